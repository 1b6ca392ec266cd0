"""Each CPU kernel against what the machine allows: a plain read, and torch's fp32 product.

python benchmarks/cpu_kernels.py [--shapes 2048x8192 576x1536] [--tokens 16 128]

Shapes are inputs x outputs. Each kernel goes through a pool of matrices that no cache holds.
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
from sparsecal._schemes import SCHEMES

POOL_BYTES, ROUNDS, SPARSITY = 300e6, 9, 0.28


def pool_of(weight, width):
    inputs = weight.shape[1]
    chosen = torch.arange(0, inputs, 10, dtype=torch.int32) if width.chooses_inputs else None
    rows, scales = pack(weight, width, chosen)
    copies = allocate((round(POOL_BYTES / rows.nbytes), *rows.shape), torch.uint8).copy_(rows)
    return copies, [Matrix(inputs, each, scales, second_inputs=chosen) for each in copies]


def each_of(product, x, matrices):
    for matrix in matrices:
        product(x, matrix)


def measure(inputs, outputs, width, counts):
    weight = torch.randn(outputs, inputs)
    memory, matrices = pool_of(weight, width)
    x = torch.randn(max(counts), inputs)
    threshold = x[0].abs().quantile(SPARSITY).item()
    masked = [each.masked((threshold, np.inf, 11 * threshold, 0.0)) for each in matrices]
    few = matrices[: 1 + int(3e8 // weight.numel()) // 8]
    contenders = {
        "read": memory.view(torch.float32).sum,
        "dense": partial(each_of, sparse_matmul, x[:1], matrices),
        "masked": partial(each_of, sparse_matmul, x[:1], masked),
        "fp32": partial(each_of, torch.mm, x, [weight.T] * len(few)),
        "bf16": partial(each_of, fast_matmul, x.bfloat16(), [weight.bfloat16().T] * len(few)),
    }
    contenders |= {n: partial(each_of, prefill_matmul, x[:n].bfloat16(), few) for n in counts}
    times = {name: np.array(each[1:]) for name, each in interleave(contenders, ROUNDS).items()}
    kept = (1 - SPARSITY) * inputs / len(matrices[0].rows)
    products = weight.numel() * len(few) / 1e9
    return [
        f"{memory.nbytes / median(times['read']) / 1e9:.1f}",
        f"{median(times['read'] / times['dense']):.2f}",
        f"{median(kept * times['read'] / times['masked']):.2f}",
        *(f"{len(x) * products / median(times[each]):.0f}" for each in ("fp32", "bf16")),
        *(f"{count * products / median(times[count]):.0f}" for count in counts),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["2048x8192", "2048x2048", "576x1536"])
    parser.add_argument("--widths", nargs="+", default=["int8", "int4+"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 128])
    flags = parser.parse_args()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    prompts = (f"prompt of {count}" for count in flags.tokens)
    columns = (
        "read, GB/s",
        "a token, of that",
        f"at {SPARSITY}",
        "fp32, G products/s",
        "bf16",
        *prompts,
    )
    print("shape", "width", *columns, sep=" | ")
    for shape in flags.shapes:
        for width in flags.widths:
            cells = measure(*map(int, shape.split("x")), SCHEMES[width], flags.tokens)
            print(shape, width, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
