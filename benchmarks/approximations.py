"""Measures the KL that single approximations cost, each one alone in an otherwise exact model.

python benchmarks/approximations.py wiki.valid.raw MODEL ...

They are the two-stage head, and an untied embedding at 4 and at 6 bits. The second half of each
window is scored.
"""

import argparse

import numpy as np
import torch
from common import WINDOW, load_model, windows

import sparsecal
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._hf.quantization.token_table import dequantize_tokens, pack_token_table

HALF = WINDOW // 2


def measure(name, text, count):
    """Return {approximation: its KL on each window}. One more window serves to calibrate."""
    model, (calibration, *batches) = load_model(name), windows(count + 1, text, name, WINDOW)
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    plan = sparsecal.calibrate(model, [calibration], channels=True).plan()
    quantized = quantized_copy(model, "int4+", [rule.layer.name for rule in plan.rules], plan)

    def logprobs():
        return [model(**batch, logits_to_keep=HALF).logits[0].log_softmax(-1) for batch in batches]

    def kl_with(module, replacement):
        with module.register_forward_hook(lambda _, args, __: replacement(*args)):
            pairs = zip(dense, logprobs(), strict=True)
            return [(p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs]

    dense = logprobs()
    kls = {"two-stage head": kl_with(head, quantized.get_output_embeddings())}
    if head.weight is not embedding.weight:
        rows, scales = pack_token_table(embedding.weight, None)
        kls["int4 embedding"] = kl_with(embedding, quantized.get_input_embeddings())
        kls["6-bit embedding"] = kl_with(
            embedding, lambda ids: dequantize_tokens(rows[ids[0]], scales)[None]
        )
    return kls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=4)
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in flags.models:
        for approximation, kls in measure(name, flags.text, flags.windows).items():
            print(name, approximation, f"{np.mean(kls):.4f}", np.round(kls, 4), sep=" | ")


if __name__ == "__main__":
    main()
