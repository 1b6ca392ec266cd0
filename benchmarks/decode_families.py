"""Times decoding on the CPU for each model family, at TinyLlama's shapes with random weights.

python benchmarks/decode_families.py gain gemma2 phi3
python benchmarks/decode_families.py layers stablelm
python benchmarks/decode_families.py trial llama

`gain` gives the speedup of sparsity 0.4 over sparsity 0, and compares it with Llama's speedup.
`layers` compares int8 at sparsity 0.4 with the dense model in plain transformers.
`trial` times the parity check that the fused step runs on first use.
"""

import argparse
import copy
import gc
import time
from functools import partial
from statistics import median

import torch
import transformers
from common import LLAMA_1B, cpu_name, decode, random_model, ratio, round_order

import sparsecal
from sparsecal._cli.generate_stats import decoded_sparsity
from sparsecal._hf.acceleration import fused
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._shipping.load_model import quantize_and_mask

PROMPT, TOKENS = torch.arange(3, 27)[None], 24


def calibrated(family):
    """Return a random model of a family, and its calibration at sparsity 0.4."""
    heads = {"head_dim": 64} if family.startswith(("gemma", "qwen")) else {}
    model = random_model(family, **LLAMA_1B | heads)
    ids = torch.randint(model.config.vocab_size, (4, 40))
    return model, sparsecal.calibrate(model, [ids], sparsity=0.4, refine=True)


def speeds_of(models, rounds):
    """Decode with each model once per round, and return {name: [tokens per second]}."""
    speeds = {name: [] for name in models}
    # Round -1 compiles the kernels, and is left out of the result.
    for round_index in range(-1, rounds):
        for name in round_order(models, round_index):
            speeds[name].append(decode(models[name], PROMPT, TOKENS)[0])
    return {name: values[1:] for name, values in speeds.items()}


def dense_and_sparse(family):
    """Return {(family, sparsity): model} for sparsities 0 and 0.4, and the sparsity achieved."""
    (sparse, result), models = calibrated(family), {}
    for sparsity, model in ((0, copy.deepcopy(sparse)), (0.4, sparse)):
        sparsecal.sparsify(model, result.with_sparsity(sparsity), kernels=True)
        models[family, sparsity] = model
    ids = decode(sparse, PROMPT, TOKENS)[2]
    assert sparsecal.decoding(sparse).path == "fused step"
    return models, decoded_sparsity(sparse, result.plan(), ids, PROMPT.numel())


def speedups(speeds, family):
    """Return each round's speedup of sparsity 0.4 over sparsity 0."""
    return [fast / slow for fast, slow in zip(speeds[family, 0.4], speeds[family, 0], strict=True)]


def gain(families, rounds):
    llama = dense_and_sparse("llama")[0]
    for family in families:
        models, achieved = dense_and_sparse(family)
        speeds = speeds_of(llama | models, rounds)
        gains = speedups(speeds, family)
        against = ratio(gains, speedups(speeds, "llama"))
        print(f"{family} at {achieved:.3f}: {median(gains):.2f}x, which is {against} Llama's")
        # A model and its masks refer to each other, so only a collection frees them.
        del models
        gc.collect()


def layers(families, rounds):
    for family in families:
        dense, result = calibrated(family)
        sparse = quantize_and_mask(quantized_copy(dense, None), result.plan(), "int8", None)
        speeds = speeds_of({"dense": dense, "sparse": sparse}, rounds)
        against = f"{ratio(speeds['sparse'], speeds['dense'])} dense bf16's"
        path = sparsecal.decoding(sparse).path
        print(f"{family}, {path}: {median(speeds['sparse']):.1f} tokens a second, {against}")


def trial(families, _):
    def timed(function, *arguments):
        start, engine = time.perf_counter(), function(*arguments)
        seconds.append(time.perf_counter() - start)
        return engine

    fused.checked_engine = partial(timed, fused.checked_engine)
    for family in families:
        model, result = calibrated(family)
        for weights in (None, "int4+4"):
            quantized, seconds = quantized_copy(model, weights), []
            # The first check may include compiling, so the median of three is reported.
            for _ in range(3):
                with sparsecal.sparsify(quantized, result, kernels=True):
                    decode(quantized, PROMPT, 2)
            print(f"{family}, {weights or 'bf16'}: {median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {"gain": gain, "layers": layers, "trial": trial}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("families", nargs="+", help="transformers' model types")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    measures[flags.measure](flags.families, flags.rounds)


if __name__ == "__main__":
    main()
