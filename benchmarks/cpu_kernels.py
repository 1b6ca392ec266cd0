"""Compares the CPU's GEMV with a plain read of memory, and its GEMM with torch's fp32 matmul.

python benchmarks/cpu_kernels.py [--shapes 2048x8192 576x1536] [--tokens 16 128]

Shapes are inputs x outputs. Each kernel runs over so many copies of a matrix that no cache can
hold them.
"""

import argparse
from functools import partial
from statistics import median

import numpy as np
import torch
from common import cpu_name, interleave

from sparsecal._engine.decoder import Matrix
from sparsecal._hf.quantization.matmul import prefill_matmul, sparse_matmul
from sparsecal._hf.quantization.packing import allocate, pack
from sparsecal._hf.quantization.upcast import fast_matmul
from sparsecal._schemes import RESIDUAL_MULTIPLE, SCHEMES

# The copies of a matrix take this much memory, which is more than any CPU's cache holds.
POOL_BYTES = 300e6
ROUNDS, SPARSITY = 9, 0.28


def packed_copies(weight, scheme):
    """Pack a weight and copy it many times. Return all copies as one tensor, and as matrices."""
    inputs = weight.shape[1]
    residuals = (
        torch.arange(0, inputs, 10, dtype=torch.int32) if scheme.lists_residual_inputs else None
    )
    rows, scales = pack(weight, scheme, residuals)
    copies = allocate((round(POOL_BYTES / rows.nbytes), *rows.shape), torch.uint8).copy_(rows)
    return copies, [Matrix(inputs, copy, scales, second_inputs=residuals) for copy in copies]


def multiply_all(matmul, x, matrices):
    for matrix in matrices:
        matmul(x, matrix)


def measure(inputs, outputs, scheme, counts):
    """Return one row of the table, for one shape and scheme and for these prompt lengths."""
    weight = torch.randn(outputs, inputs)
    memory, matrices = packed_copies(weight, scheme)
    x = torch.randn(max(counts), inputs)
    threshold = x[0].abs().quantile(SPARSITY).item()
    limits = threshold, np.inf, RESIDUAL_MULTIPLE * threshold, 0.0
    masked = [matrix.masked(limits) for matrix in matrices]
    # A GEMM takes far longer than a GEMV, so it gets fewer matrices.
    few = matrices[: 1 + int(3e8 // weight.numel()) // 8]
    contenders = {
        "read": memory.view(torch.float32).sum,
        "dense": partial(multiply_all, sparse_matmul, x[:1], matrices),
        "masked": partial(multiply_all, sparse_matmul, x[:1], masked),
        "fp32": partial(multiply_all, torch.mm, x, [weight.T] * len(few)),
        "bf16": partial(multiply_all, fast_matmul, x.bfloat16(), [weight.bfloat16().T] * len(few)),
    }
    contenders |= {n: partial(multiply_all, prefill_matmul, x[:n].bfloat16(), few) for n in counts}
    # The first round only warms up.
    times = {name: np.array(ts[1:]) for name, ts in interleave(contenders, ROUNDS).items()}
    kept_fraction = (1 - SPARSITY) * inputs / len(matrices[0].rows)
    giga_macs = weight.numel() * len(few) / 1e9
    return [
        f"{memory.nbytes / median(times['read']) / 1e9:.1f}",
        f"{median(times['read'] / times['dense']):.2f}",
        f"{median(kept_fraction * times['read'] / times['masked']):.2f}",
        *(f"{len(x) * giga_macs / median(times[name]):.0f}" for name in ("fp32", "bf16")),
        *(f"{count * giga_macs / median(times[count]):.0f}" for count in counts),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["2048x8192", "2048x2048", "576x1536"])
    parser.add_argument("--widths", nargs="+", default=["int8", "int4+"], help="schemes")
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 128])
    flags = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    prompts = (f"prefill of {count}" for count in flags.tokens)
    columns = (
        "read, GB/s",
        "GEMV, as a fraction of that",
        f"the same at sparsity {SPARSITY}",
        "fp32, G multiply-adds/s",
        "bf16",
        *prompts,
    )
    print("shape", "scheme", *columns, sep=" | ")
    for shape in flags.shapes:
        for scheme in flags.widths:
            cells = measure(*map(int, shape.split("x")), SCHEMES[scheme], flags.tokens)
            print(shape, scheme, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
