"""Rounding a weight matrix to levels, steps and scales. packing.py then stores them as tiles."""

from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from sparsecal._kernels.cpu import simd
from sparsecal._kernels.cpu.jit import helper, kernel
from sparsecal._kernels.cpu.threads import parallel_for
from sparsecal._kernels.cpu.tiles import GROUPS, TILE
from sparsecal._run.widths import Width

CHUNK = 64  # inputs rounded at a time: a tile of them, in fp32, fits the L1 cache


class Rounded(NamedTuple):
    """A weight is `level * step[output % GROUPS] * scale`, summed over its input's rows.

    The first three axes of the levels and steps are [rows per input, tiles, chunks].
    """

    levels: Tensor  # int8 [..., TILE, CHUNK]
    steps: Tensor  # bf16 [..., GROUPS, CHUNK]
    scales: Tensor  # bf16 [outputs]


def round_weight(weight: Tensor, width: Width) -> Rounded:
    """Round a CPU weight [outputs, inputs].

    An output's scale is the root mean square of its weights, so that outputs of any size can
    share a group. It is not finite if one of those weights is not.
    """
    weight = (weight if weight.dtype in simd.FORMATS else weight.float()).detach().contiguous()
    outputs, inputs = weight.shape
    blocks = width.rows_per_input, -(-outputs // TILE), -(-inputs // CHUNK)
    levels = np.empty((*blocks, TILE, CHUNK), np.int8)
    steps, scales = np.zeros((*blocks, GROUPS, CHUNK), np.uint16), np.empty(outputs, np.uint16)
    source = simd.FORMATS[weight.dtype], weight.data_ptr(), inputs
    _round(levels, steps, scales, *source, width.bits, np.array(width.step_factors, np.float32))
    floats = (torch.from_numpy(each).view(torch.bfloat16) for each in (steps, scales))
    return Rounded(torch.from_numpy(levels), *floats)


@helper(inline="always")
def _level(weight: np.float32, inverse_step: np.float32, lowest: np.float32) -> np.float32:
    return min(max(np.rint(weight * inverse_step), lowest), -lowest - np.float32(1))


@helper(error_model="numpy", fastmath={"nnan", "nsz", "contract"})
def _round_group(
    levels: np.ndarray,
    steps: np.ndarray,
    weights: np.ndarray,
    group: int,
    bits: int,
    factors: np.ndarray,
) -> None:
    """Round one group of `weights` [TILE, CHUNK], and leave in it what the rounding missed.

    Every loop runs along the inputs, which lets it be vectorised.
    """
    lowest = np.float32(-(1 << bits - 1))
    work, tried = np.zeros((4, CHUNK), np.float32), np.empty(CHUNK, np.uint16)
    peak, inverse, error, least = work[0], work[1], work[2], work[3]
    for output in range(group, TILE, GROUPS):
        for i in range(len(peak)):
            peak[i] = weights[output, i] if abs(weights[output, i]) > abs(peak[i]) else peak[i]
    for attempt in range(len(factors)):
        for i in range(len(peak)):  # the sign sends the peak to the longer, negative side
            simd.write(tried, i, peak[i] / lowest * factors[attempt])
            step = simd.read(tried, i)
            inverse[i], error[i] = np.float32(1) / step if abs(step) > 1e-30 else np.float32(0), 0
        for output in range(group, TILE, GROUPS):
            for i in range(len(peak)):
                weight = weights[output, i]
                miss = weight - _level(weight, inverse[i], lowest) * simd.read(tried, i)
                error[i] += miss * miss
        for i in range(len(peak)):
            is_best = (attempt == 0) | (error[i] < least[i])
            least[i] = error[i] if is_best else least[i]
            steps[group, i] = tried[i] if is_best else steps[group, i]
    for i in range(len(peak)):
        step = simd.read(steps, group * CHUNK + i)
        inverse[i] = np.float32(1) / step if abs(step) > 1e-30 else np.float32(0)
    for output in range(group, TILE, GROUPS):
        for i in range(len(peak)):
            level = _level(weights[output, i], inverse[i], lowest)
            levels[output, i] = np.int32(level)
            weights[output, i] -= level * simd.read(steps, group * CHUNK + i)


@helper(fastmath={"reassoc"})
def _root_mean_square(weight: np.ndarray, start: int, count: int) -> np.float32:
    total = 0.0
    for i in range(start, start + count):
        total += np.float64(simd.read(weight, i)) ** 2
    return np.float32(np.sqrt(total / count))


@helper(error_model="numpy")
def _round_tiles(
    begin: int,
    end: int,
    levels: np.ndarray,
    steps: np.ndarray,
    scales: np.ndarray,
    weight: np.ndarray,
    bits: int,
    factors: np.ndarray,
) -> None:
    (outputs, inputs), block = weight.shape, np.empty((TILE, CHUNK), np.float32)
    for tile in range(begin, end):
        first, last = tile * TILE, min(outputs, (tile + 1) * TILE)
        for output in range(first, last):
            simd.write(scales, output, _root_mean_square(weight, output * inputs, inputs))
        for chunk in range(levels.shape[2]):
            start = chunk * CHUNK
            block.fill(0)
            for output in range(first, last):
                scale = simd.read(scales, output)
                if 0 < scale < np.inf:
                    own = block[output - first]
                    for i in range(min(CHUNK, inputs - start)):
                        own[i] = simd.read(weight, output * inputs + start + i) / scale
            for row in range(len(levels)):  # a second row rounds what the first left in the block
                own_levels, own_steps = levels[row, tile, chunk], steps[row, tile, chunk]
                for group in range(GROUPS):
                    _round_group(own_levels, own_steps, block, group, bits, factors)


@kernel
def _round(
    levels: np.ndarray,
    steps: np.ndarray,
    scales: np.ndarray,
    like: np.ndarray,
    weight_at: int,
    inputs: int,
    bits: int,
    factors: np.ndarray,
) -> None:
    weight = carray(simd.pointer(weight_at, like), (len(scales), inputs))
    parallel_for(_round_tiles, levels.shape[1], (levels, steps, scales, weight, bits, factors))
