"""One token through one linear layer on the CPU: torch, our kernel unmasked, and at sparsity 0.5.

python benchmarks/decode_product.py [--tokens 8]
"""

import argparse
import copy
from functools import partial
from statistics import median

import torch
from common import interleave
from torch import nn

import sparsecal

SHAPES = [(4096, 11008), (11008, 4096), (4096, 4096)]  # inputs, outputs
POOL_BYTES = 500e6  # of weights in each variant, so that none is still cached at its next turn
ROUNDS = 21


def call_each(layers, x):
    for layer in layers:
        layer(x)


@torch.no_grad()
def measure(inputs, outputs, dtype, tokens):
    """Seconds [round][torch, nothing masked, half masked]."""
    layer = nn.Linear(inputs, outputs, bias=False).to(dtype)
    count = round(POOL_BYTES / layer.weight.nbytes)
    pools = [nn.ModuleList(copy.deepcopy(layer) for _ in range(count)) for _ in range(3)]
    x = torch.randn(tokens, inputs).to(dtype)
    names, half = [str(index) for index in range(count)], x.abs().median().item()
    with (
        sparsecal.sparsify(pools[1], dict.fromkeys(names, 0.0), kernels=True),
        sparsecal.sparsify(pools[2], dict.fromkeys(names, half), kernels=True),
    ):
        expected = layer(x * (x.abs() >= half))
        torch.testing.assert_close(pools[2][0](x), expected, atol=2e-2, rtol=2e-2)
        times = interleave({pool: partial(call_each, pool, x) for pool in pools}, ROUNDS)
    return [[each / count for each in turn] for turn in zip(*times.values(), strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1)
    tokens = parser.parse_args().tokens
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads, {tokens} token(s), medians of {ROUNDS} rounds\n")
    print("| layer | dtype | torch, ms | unmasked | at 0.5 | kernel gain | sparsity gain | both |")
    print("|---" * 8 + "|")
    for inputs, outputs in SHAPES:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            rounds = measure(inputs, outputs, dtype, tokens)
            cells = [f"{inputs} x {outputs}", str(dtype).removeprefix("torch.")]
            cells += [f"{median(times) * 1e3:.2f}" for times in zip(*rounds, strict=True)]
            for slow, fast in ((0, 1), (1, 2), (0, 2)):
                cells.append(f"{median(times[slow] / times[fast] for times in rounds):.2f}x")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
