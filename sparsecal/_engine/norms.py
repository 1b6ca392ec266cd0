"""RMS norm and LayerNorm on a CPU, for fp32 activations and weights in the model's dtype."""

from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine.decoder import Norm, address_of
from sparsecal._engine.gemv import copy_cast, record_dtype
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel

# This record is the form in which compiled code reads a `Norm`. `gains` is the address of `size`
# gains, or 0 where the model has no such norm. `biases` is an address too, or 0 for an RMS norm.
NORM = record_dtype("gains biases size", "epsilon offset")


def norm_fields(norm: Norm | None) -> tuple[Any, ...]:
    """Return the fields of a `NORM` record, in order."""
    if norm is None:
        return 0, 0, 0, 0.0, 0.0
    addresses = address_of(norm.gains), address_of(norm.biases)
    return *addresses, len(norm.gains), norm.epsilon, norm.offset


@helper(error_model="numpy", fastmath={"reassoc"})  # Reassociation lets LLVM vectorize the sums.
def normalize_in_place(x: np.ndarray, norm: np.record, like: np.ndarray) -> None:
    """Normalize each run of `norm.size` values in the flat array x, if the model has this norm."""
    if not norm.gains:
        return
    gains, offset = carray(simd.pointer(norm.gains, like), 0), np.float32(norm.offset)
    biases = carray(simd.pointer(norm.biases, like), 0)
    for first in range(0, len(x), norm.size):
        values, total, squares = x[first : first + norm.size], np.float32(0), np.float32(0)
        if norm.biases:
            # LayerNorm is an RMS norm of the values less their mean, to which a bias is added.
            for i in range(len(values)):
                total += values[i]
            for i in range(len(values)):
                values[i] -= total / np.float32(len(values))
        for i in range(len(values)):
            squares += values[i] * values[i]
        scale = np.float32(1 / np.sqrt(squares / len(values) + norm.epsilon))
        for i in range(len(values)):
            values[i] *= scale * (offset + simd.read(gains, i))
        for i in range(len(values) if norm.biases else 0):
            values[i] += simd.read(biases, i)


@helper
def normalized(x: np.ndarray, norm: np.record, like: np.ndarray) -> np.ndarray:
    """Return a normalized copy of x [tokens, hidden size]."""
    out = x.copy()
    normalize_in_place(out.reshape(out.size), norm, like)
    return out


@kernel
def rms_norm_kernel(
    like: np.ndarray,
    out_address: int,
    x_address: int,
    gains_address: int,
    count: int,
    size: int,
    epsilon: float,
    offset: float,
) -> None:
    """Apply an RMS norm to each run of `size` among `count` values. All arrays have one dtype."""
    x, norm = np.empty(count, np.float32), np.zeros(1, NORM)
    record = norm[0]
    record.gains, record.size, record.epsilon, record.offset = gains_address, size, epsilon, offset
    copy_cast(x, carray(simd.pointer(x_address, like), count))
    normalize_in_place(x, norm[0], like)
    copy_cast(carray(simd.pointer(out_address, like), count), x)
