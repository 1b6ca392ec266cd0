"""RMS normalisation in one call, where torch makes eight."""

import numpy as np
from numba import carray, njit
from torch import Tensor

from . import simd


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Llama's norm. Unchecked: `weight` is contiguous, and has the dtype and width of x."""
    x = x.contiguous()
    shape = x.shape
    out, width = x.new_empty(*shape), shape[-1]
    addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr()
    _rms_norm(simd.FORMATS[x.dtype], *addresses, x.numel() // width, width, epsilon)
    return out


@njit(cache=True, nogil=True, fastmath={"reassoc"})  # so that the sum is vectorised
def _mean_square(x: np.ndarray) -> np.float32:
    total = np.float32(0)
    for column in range(len(x)):
        value = simd.read(x, column)
        total += value * value
    return total / np.float32(len(x))


@njit(cache=True, nogil=True, error_model="numpy")
def _rms_norm(
    like: np.ndarray, out_at: int, x_at: int, weight_at: int, rows: int, width: int, epsilon: float
) -> None:
    out = carray(simd.pointer(out_at, like), (rows, width))
    x = carray(simd.pointer(x_at, like), (rows, width))
    weight = carray(simd.pointer(weight_at, like), width)
    for row in range(rows):
        source, target = x[row], out[row]
        scale = np.float32(1) / np.sqrt(_mean_square(source) + np.float32(epsilon))
        for column in range(width):
            # Rounded before the weight and after it, as in transformers.
            simd.write(target, column, simd.read(source, column) * scale)
            simd.write(target, column, simd.read(target, column) * simd.read(weight, column))
