"""Each family at TinyLlama's shapes, with random weights, on the CPU.

python benchmarks/decode_families.py gain gemma2 phi3   # of sparsity 0.4 over 0, beside Llama's
python benchmarks/decode_families.py layers stablelm    # int8 at 0.4, against transformers alone
python benchmarks/decode_families.py trial llama        # what the step's first-use check takes
"""

import argparse
import copy
import gc
import time
from functools import partial
from statistics import median

import torch
import transformers
from common import LLAMA_1B, cpu_name, decode, random_model, ratio

import sparsecal
from sparsecal._cli.generate_stats import decoded_sparsity
from sparsecal._hf.acceleration import fused
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._shipping.load_model import sparse_from

PROMPT, TOKENS = torch.arange(3, 27)[None], 24


def calibrated(family):
    heads = {"head_dim": 64} if family.startswith(("gemma", "qwen")) else {}
    model = random_model(family, **LLAMA_1B | heads)
    ids = torch.randint(model.config.vocab_size, (4, 40))
    return model, sparsecal.calibrate(model, [ids], sparsity=0.4, refine=True)


def speeds_of(models, rounds):
    """{name: [tokens a second in each round]}, taking turns."""
    speeds = {name: [] for name in models}
    for turn in range(-1, rounds):  # the first compiles
        for name in list(models)[:: -1 if turn % 2 else 1]:
            speeds[name].append(decode(models[name], PROMPT, TOKENS)[0])
    return {name: own[1:] for name, own in speeds.items()}


def pair(family):
    """The model with the fused step, at 0.4 and with nothing masked."""
    (sparse, result), models = calibrated(family), {}
    for sparsity, model in ((0, copy.deepcopy(sparse)), (0.4, sparse)):
        sparsecal.sparsify(model, result.with_sparsity(sparsity), kernels=True)
        models[family, sparsity] = model
    ids = decode(sparse, PROMPT, TOKENS)[2]
    assert sparsecal.decoding(sparse).path == "fused step"
    return models, decoded_sparsity(sparse, result.plan(), ids, PROMPT.numel())


def gain(families, rounds):
    llama = pair("llama")[0]
    for family in families:
        models, achieved = pair(family)
        speeds = speeds_of(llama | models, rounds)
        own, base = (
            [fast / slow for fast, slow in zip(speeds[each, 0.4], speeds[each, 0], strict=True)]
            for each in (family, "llama")
        )
        print(
            f"{family} at {achieved:.3f}: {median(own):.2f}x, which is {ratio(own, base)} Llama's"
        )
        del models
        gc.collect()  # a model and its masks refer to each other


def layers(families, rounds):
    for family in families:
        dense, result = calibrated(family)
        sparse = sparse_from(quantized_copy(dense, None), result.plan(), "int8")
        speeds = speeds_of({"dense": dense, "sparse": sparse}, rounds)
        against = f"{ratio(speeds['sparse'], speeds['dense'])} dense bf16's"
        path = sparsecal.decoding(sparse).path
        print(f"{family}, {path}: {median(speeds['sparse']):.1f} a second, {against}")


def trial(families, _):
    def timed(function, *arguments):
        start, step = time.perf_counter(), function(*arguments)
        seconds.append(time.perf_counter() - start)
        return step

    fused.checked_engine = partial(timed, fused.checked_engine)
    for family in families:
        model, result = calibrated(family)
        for weights in (None, "int4+4"):
            own, seconds = quantized_copy(model, weights), []
            for _ in range(3):  # the first may compile
                with sparsecal.sparsify(own, result, kernels=True):
                    decode(own, PROMPT, 2)
            print(f"{family}, {weights or 'bf16'}: {median(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {each.__name__: each for each in (gain, layers, trial)}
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
