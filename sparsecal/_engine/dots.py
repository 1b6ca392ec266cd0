"""A few tokens times 16-bit weights that lie as torch stores them, which spares a copy of those."""

import numpy as np
from numba import carray

from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for

FEW = 4


@helper(fastmath={"reassoc", "contract"})
def _dot_span(begin: int, end: int, out: np.ndarray, x: np.ndarray, weight: np.ndarray) -> None:
    last, inputs = len(x) - 1, x.shape[1]
    b, c, d = min(1, last), min(2, last), last  # with fewer tokens, the last is taken again
    for output in range(begin, end):
        sum_a = sum_b = sum_c = sum_d = np.float32(0)
        for at in range(inputs):
            own = simd.read(weight, output * inputs + at)
            sum_a += own * simd.read(x, at)
            sum_b += own * simd.read(x, b * inputs + at)
            sum_c += own * simd.read(x, c * inputs + at)
            sum_d += own * simd.read(x, d * inputs + at)
        out[0, output], out[b, output], out[c, output], out[d, output] = sum_a, sum_b, sum_c, sum_d


@kernel
def dot_products(out: np.ndarray, x: np.ndarray, like: np.ndarray, weight_at: int) -> None:
    """`out = x @ weight.T`, for up to `FEW` tokens in fp32."""
    parallel_for(_dot_span, out.shape[1], (out, x, carray(simd.pointer(weight_at, like), 0)))
