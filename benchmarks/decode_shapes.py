"""Times int4+ against llama.cpp on a model's published shapes, with random weights.

python benchmarks/decode_shapes.py WORK wide-mlp --sparsity 0.2 --peer Q4_0
python benchmarks/decode_shapes.py WORK qwen3.5-2b

Random weights show speed, and say nothing of quality. Our side is timed as `sparsecal serve` runs
it, and through transformers' `generate`. llama.cpp is timed with and without flash attention, and
gets the better of the two in each column. The folder WORK keeps the quantized models for the next
call. peer.py says what must be installed.
"""

import argparse
import gc
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from common import cpu_name, decode, random_model, ratio
from decode_frontier import (
    NO_FLASH,
    PROMPTS,
    TOKENS,
    engine_speed,
    measure_long_prompt,
    measure_speeds,
)
from peer import convert, instructions, llama_cpp

import sparsecal
from sparsecal._cli.generate_stats import decoded_sparsity
from sparsecal._engine.decoder import UnsupportedModelError
from sparsecal._engine.folder import open_engine
from sparsecal._hf.acceleration.backend import TransformersBackend
from sparsecal._hf.quantization.upcast import upcasting


def sizes(vocabulary, hidden, mlp, blocks, heads, kv_heads, **others):
    """Return the arguments of a config under transformers' names."""
    return others | {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


# Each entry has a model type of transformers, and the arguments of its config.
SHAPES = {
    # This has the blocks of Qwen2.5-1.5B, and 1.4B weights in all.
    "wide-mlp": ("llama", sizes(32000, 1536, 8960, 28, 12, 2)),
    "afm-4.5b": ("arcee", sizes(128005, 2560, 18432, 36, 20, 4, head_dim=128)),
    "qwen3.5-2b": (
        "qwen3_5_text",
        sizes(248320, 2048, 6144, 24, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True),
    ),
    # LFM2's MLP has two thirds of the stated size.
    "lfm2-1.2b": (
        "lfm2",
        sizes(65536, 2048, 12288, 16, 32, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    ),
    "gemma-4-e2b": (
        "gemma4_text",
        sizes(262144, 1536, 6144, 35, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True)
        | {"layer_types": (4 * ["sliding_attention"] + ["full_attention"]) * 7}
        | {"final_logit_softcapping": 30.0},
    ),
}
# A ReLU² model is given this fraction of zeros behind its activation, which is an assumption.
RELU_ZEROS = 0.85
# The tokens of the calibration data and of the prompts lie in this range, which any model can read.
TOKEN_RANGE = 1000, 30000


def make_relu_sparse(model, ids):
    """Shift every up projection of a model, so that `RELU_ZEROS` of its outputs are negative.

    The layer has no bias, so the shift is made along the mean of its inputs. Adding one vector to
    all embeddings makes that mean a large part of every input.
    """

    def shift(layer, args):
        x = args[0].flatten(0, 1).float()
        mean, outputs = x.mean(0), x @ layer.weight[:1024].float().T
        layer.weight -= outputs.quantile(RELU_ZEROS) * mean / mean.square().sum()

    embeddings = model.get_input_embeddings().weight
    embeddings += embeddings[-1].clone()
    with ExitStack() as hooks, upcasting(model):
        for block in model.model.layers:
            hooks.enter_context(block.mlp.up_proj.register_forward_pre_hook(shift))
        model.model(ids)


def prepare(shape, folder, sparsity):
    """Build a random model, and write its checkpoint, its run and its export into a folder."""
    family, options = SHAPES[shape]
    model, ids = random_model(family, **options), torch.randint(*TOKEN_RANGE, (4, 40))
    print(f"{shape} has {model.num_parameters() / 1e9:.2f}B weights")
    if family == "arcee":
        make_relu_sparse(model, ids)
    with upcasting(model):
        result = sparsecal.calibrate(model, [ids], sparsity, refine=True, output=folder / "run")
    model.save_pretrained(folder / "checkpoint")
    sparsecal.export_hf(model, result.plan(dense_prefix="prompt"), folder / "export", "int4+")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--sparsity", type=float, default=0.15)
    parser.add_argument("--peer", default="Q4_K_M")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--long-prompt", type=int, help="also decode after this many tokens")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    folder = flags.work / f"{flags.shape}-{flags.sparsity}-{flags.peer}"
    if not (folder / "export").exists():
        shutil.rmtree(folder, ignore_errors=True)
        prepare(flags.shape, folder, flags.sparsity)
        # The converter needs the memory of the model.
        gc.collect()
    if (folder / "checkpoint").exists():
        convert(folder / "checkpoint", folder, flags.peer, imatrix={})
        shutil.rmtree(folder / "checkpoint")
        (folder / "F16.gguf").unlink()
    if not flags.rounds:
        return

    model = sparsecal.load_model(folder / "export")
    try:
        backend = open_engine(folder / "export", in_memory=True)
    except UnsupportedModelError:
        backend = TransformersBackend(model, {})
    timers = {
        type(backend).__name__: partial(engine_speed, backend),
        "generate": lambda ids, tokens: decode(model, torch.tensor([ids]), tokens)[:2],
    }
    ours, prompts = list(timers), torch.randint(*TOKEN_RANGE, (flags.rounds, 1, max(PROMPTS)))
    with ExitStack() as processes:
        for name in (flags.peer, flags.peer + NO_FLASH):
            context = (flags.long_prompt or 0) + 2 * max(PROMPTS)
            peer = llama_cpp(folder / f"{flags.peer}.gguf", context, name == flags.peer)
            timers[name] = processes.enter_context(peer).speed
        speeds = measure_speeds(timers, prompts, flags.rounds)
        if flags.long_prompt:
            long_prompt = torch.randint(*TOKEN_RANGE, (flags.long_prompt,)).tolist()
            for name, phases in measure_long_prompt(timers, long_prompt, flags.rounds).items():
                speeds[name] |= phases

    ids = decode(model, prompts[0, :, : min(PROMPTS)], TOKENS)[2]
    achieved = decoded_sparsity(model, sparsecal.load(folder / "run").plan(), ids, min(PROMPTS))
    print(f"{cpu_name()}, {torch.get_num_threads()} threads. llama.cpp has {instructions()}")
    print(
        f"{flags.shape} decodes at a sparsity of {achieved:.3f}: {sparsecal.decoding(model).path}"
    )
    for phase, with_flash in speeds[flags.peer].items():
        best = max(with_flash, speeds[flags.peer + NO_FLASH][phase], key=median)
        cells = (f"{name} {ratio(speeds[name][phase], best)}" for name in ours)
        print(phase, f"{flags.peer} {median(best):.1f} tokens a second", *cells, sep=" | ")


if __name__ == "__main__":
    main()
