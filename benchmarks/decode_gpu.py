"""Times `generate()` on a CUDA GPU, at the shapes of a 7B Llama. It downloads nothing.

python benchmarks/decode_gpu.py [--blocks 8]

Each line of output has what was measured, the figure and any target, separated by tabs.
With --toy, the script runs on the CPU at tiny sizes, which only tests the script itself.
"""

import argparse
import sys
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import torch
from common import interleave, ratio, reloaded
from transformers import AutoModelForCausalLM, LlamaConfig

import sparsecal
from sparsecal._cli.generate_stats import decoded_sparsity

PROMPT, TOKENS = 8, 200


def exported(model, result):
    """Export a model with a result's thresholds, and load the export through transformers."""
    with TemporaryDirectory() as folder:
        sparsecal.export_hf(model, result, folder)
        options = {"device_map": str(model.device), "trust_remote_code": True}
        return AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32, help="32 blocks need about 45 GB")
    parser.add_argument("--toy", action="store_true")
    flags = parser.parse_args()
    if not flags.toy and not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    toy = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = LlamaConfig(**toy if flags.toy else {"num_hidden_layers": flags.blocks})
    torch.manual_seed(0)
    with torch.device("cpu" if flags.toy else "cuda"):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (8, PROMPT + TOKENS))
    dense = reloaded(dense, ids.device)
    result = sparsecal.calibrate(dense, [ids], refine=True)
    sparse, unmasked = exported(dense, result), exported(dense, result.with_sparsity(0))

    def generate(model, **options):
        length = {"max_new_tokens": TOKENS, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(ids[:1, :PROMPT], do_sample=False, **length, **options).cpu()

    contenders = {
        "sparse": partial(generate, sparse),
        "unmasked": partial(generate, unmasked),
        # On a GPU, a static cache makes transformers compile its decoding step.
        "compiled transformers": partial(generate, dense, cache_implementation="static"),
    }
    interleave(contenders, 2)  # This compiles the kernels.
    for name, model in (("sparse", sparse), ("unmasked", unmasked)):
        decoding = sparsecal.decoding(model)
        print(f"path of the {name} model\t{decoding.path}: {decoding.reason}\tfused step")
    times = interleave(contenders, 5)
    print(f"decoding at 0.5\t{TOKENS / median(times['sparse']):.1f} tokens a second\t")
    for name, target in (("unmasked", ""), ("compiled transformers", "at least 1.25x")):
        print(f"  against {name}\t{ratio(times[name], times['sparse'])}\t{target}")
    decoded = generate(sparse).to(ids.device)
    print(f"  its sparsity\t{decoded_sparsity(sparse, result.plan(), decoded, PROMPT):.3f}\t")


if __name__ == "__main__":
    main()
