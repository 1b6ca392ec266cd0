"""Rounding a weight matrix to levels, steps and scales, and storing those as tiles."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from sparsecal._engine.decoder import Array, address_of
from sparsecal._engine.tiles import GROUPS, PLACES, TILE, TILE_BYTES, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for, thread_count
from sparsecal._schemes import Scheme

CHUNK = 64  # inputs rounded at a time: a tile of them, in fp32, fits the L1 cache


class QuantizedWeight(NamedTuple):
    """A weight is `level * step[output % GROUPS] * scale`, summed over its input's rows.

    The first two axes of the levels and steps are [chunks of rows, tiles]. The second rows begin a
    chunk of their own.
    """

    levels: np.ndarray  # int8 [..., TILE, CHUNK]
    steps: np.ndarray  # the bits of bf16 [..., GROUPS, CHUNK]
    scales: np.ndarray  # the bits of bf16 [outputs]


def quantize_weight(
    weight: Array, like: np.ndarray, scheme: Scheme, chosen: np.ndarray
) -> QuantizedWeight:
    """Round a contiguous weight [outputs, inputs], of the dtype that `like` stands for.

    `chosen` lists, in rising order, the inputs that get a second row. An output's scale is the root
    mean square of its weights, so that outputs of any size can share a group. It is not finite if
    one of those weights is not.
    """
    outputs, inputs = weight.shape
    blocks = -(-inputs // CHUNK) - (-len(chosen) // CHUNK), -(-outputs // TILE)
    levels = np.empty((*blocks, TILE, CHUNK), np.int8)
    steps, scales = np.zeros((*blocks, GROUPS, CHUNK), np.uint16), np.empty(outputs, np.uint16)
    source, factors = (like, address_of(weight), inputs), np.array(scheme.scale_factors, np.float32)
    _round(levels, steps, scales, *source, chosen.astype(np.int64), scheme.bits, factors)
    return QuantizedWeight(levels, steps, scales)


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
    chosen: np.ndarray,
    bits: int,
    factors: np.ndarray,
) -> None:
    (outputs, inputs), own_block = weight.shape, np.empty((TILE, CHUNK), np.float32)
    first_chunks = -(-inputs // CHUNK)
    missed = np.zeros((len(levels) - first_chunks, TILE, CHUNK), np.float32)  # by the first rows
    for tile in range(begin, end):
        first, last, taken = tile * TILE, min(outputs, (tile + 1) * TILE), 0
        for output in range(first, last):
            simd.write(scales, output, _root_mean_square(weight, output * inputs, inputs))
        for chunk in range(len(levels)):
            start, block = chunk * CHUNK, own_block
            if chunk >= first_chunks:
                block = missed[chunk - first_chunks]
            else:
                block.fill(0)
                for output in range(first, last):
                    scale, own = simd.read(scales, output), block[output - first]
                    for i in range(min(CHUNK, inputs - start) if 0 < scale < np.inf else 0):
                        own[i] = simd.read(weight, output * inputs + start + i) / scale
            for group in range(GROUPS):
                _round_group(levels[chunk, tile], steps[chunk, tile], block, group, bits, factors)
            while taken < len(chosen) and chosen[taken] < start + CHUNK:
                to, column = missed[taken // CHUNK], chosen[taken] - start
                for output in range(TILE):
                    to[output, taken % CHUNK] = block[output, column]
                taken += 1


@kernel
def _round(
    levels: np.ndarray,
    steps: np.ndarray,
    scales: np.ndarray,
    like: np.ndarray,
    weight_at: int,
    inputs: int,
    *how: Any,
) -> None:
    weight = carray(simd.pointer(weight_at, like), (len(scales), inputs))
    parallel_for(_round_tiles, levels.shape[1], (levels, steps, scales, weight, *how))


_SLAB = 8 * TILE  # outputs rounded at a time, for each thread: their levels take a byte each


def allocate(shape: tuple[int, ...]) -> np.ndarray:
    """Bytes for weights. numpy asks for huge pages, which save a page walk for each row read."""
    memory = np.empty(math.prod(shape) + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: math.prod(shape)].reshape(shape)


def pack_into(
    rows: np.ndarray, weight: Array, like: np.ndarray, scheme: Scheme, chosen: np.ndarray
) -> np.ndarray:
    """Round a weight as `quantize_weight` takes it into packed rows, and return their scales."""
    scales, slab, inputs = [], _SLAB * thread_count(), weight.shape[1]
    for first in range(0, len(weight), slab):
        levels, steps, own_scales = quantize_weight(
            weight[first : first + slab], like, scheme, chosen
        )
        at, seconds = first // TILE * TILE_BYTES[scheme.bits], -(-inputs // CHUNK)
        _write(rows[:inputs], at, levels[:seconds], steps[:seconds], scheme.bits)
        _write(rows[inputs:], at, levels[seconds:], steps[seconds:], scheme.bits)
        scales.append(own_scales)
    return np.concatenate(scales)


@helper
def _write_tiles(
    rows: np.ndarray, at: int, levels: np.ndarray, steps: np.ndarray, bits: int
) -> None:
    """Write one tile into each of `rows`, at byte `at`, from `levels` [TILE, CHUNK]."""
    words, zero = np.zeros((TILE * bits // 16, CHUNK), np.uint16), np.int32(1 << bits - 1)
    for output in range(TILE):
        word, shift = PLACES[bits // 8, output]
        for i in range(CHUNK):
            words[word, i] |= np.uint16(np.int32(levels[output, i]) + zero << np.int32(shift))
    for i in range(len(rows)):
        start = np.int64(rows.ctypes.data) + i * rows.shape[1] + at
        own_words = carray(simd.pointer(start, words), len(words))
        own_steps = carray(simd.pointer(start + 2 * len(words), steps), GROUPS)
        for word in range(len(words)):
            own_words[word] = words[word, i]
        for group in range(GROUPS):
            own_steps[group] = steps[group, i]


@helper
def _write_chunks(
    begin: int,
    end: int,
    rows: np.ndarray,
    at: int,
    levels: np.ndarray,
    steps: np.ndarray,
    bits: int,
) -> None:
    for chunk in range(begin, end):
        own = rows[chunk * CHUNK : (chunk + 1) * CHUNK]
        for tile in range(levels.shape[1]):
            place = at + row_bytes(tile * TILE, bits)
            _write_tiles(own, place, levels[chunk, tile], steps[chunk, tile], bits)


@kernel
def _write(rows: np.ndarray, at: int, levels: np.ndarray, steps: np.ndarray, bits: int) -> None:
    parallel_for(_write_chunks, len(levels), (rows, at, levels, steps, bits))
