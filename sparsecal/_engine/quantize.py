"""Quantizes a weight matrix, and packs the result into the tiles that tiles.py describes."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from sparsecal._engine.decoder import Array, address_of
from sparsecal._engine.tiles import (
    FIELD_POSITIONS,
    GROUPS,
    SCALE_PREFIX,
    SCALE_SHIFT,
    TILE,
    TILE_BYTES,
    ZERO_POINT_MASK,
    decode_group,
    row_bytes,
    tile_count,
)
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for, thread_count
from sparsecal._schemes import Scheme

# This many inputs are quantized at a time, since one tile of them in fp32 fits the L1 cache.
CHUNK = 64
# `pack_into` quantizes this many outputs per thread at a time. That limits its temporary memory,
# since each quantized value takes a whole byte until it is packed.
_OUTPUTS_PER_THREAD = 8 * TILE
# With zero points, an output scale is this multiple of its weights' root mean square. The sign
# marks the matrix, as tiles.py says. The size keeps every group scale below its limit of 2.
_ZERO_POINT_OUTPUT_FACTOR = -64.0


class QuantizedWeight(NamedTuple):
    """A quantized weight matrix before it is packed.

    tiles.py says how these arrays give a weight. The rows are held in chunks of `CHUNK`, and the
    residual rows begin a chunk of their own.

    Attributes:
        values: The quantized values, uint8 [chunks, tiles, TILE, CHUNK].
        group_words: The groups' scales and zero points, uint16 [chunks, tiles, GROUPS, CHUNK].
        output_scales: bf16 as uint16, [outputs].
    """

    values: np.ndarray
    group_words: np.ndarray
    output_scales: np.ndarray


def quantize_weight(
    weight: Array, like: np.ndarray, scheme: Scheme, residual_inputs: np.ndarray
) -> QuantizedWeight:
    """Quantize a weight matrix.

    An output's scale follows the root mean square of its weights, so that outputs of very different
    sizes can be in one group. That scale is not finite if any of those weights is not.

    Args:
        weight: The weights, contiguous [outputs, inputs].
        like: The dtype carrier of the weights.
        scheme: The quantization scheme.
        residual_inputs: The inputs that get a residual row, in rising order.

    Returns:
        The quantized values and their scales.
    """
    outputs, inputs = weight.shape
    chunks = math.ceil(inputs / CHUNK) + math.ceil(len(residual_inputs) / CHUNK)
    result = QuantizedWeight(
        np.empty((chunks, tile_count(outputs), TILE, CHUNK), np.uint8),
        np.zeros((chunks, tile_count(outputs), GROUPS, CHUNK), np.uint16),
        np.empty(outputs, np.uint16),
    )
    indices, factors = residual_inputs.astype(np.int64), np.array(scheme.scale_factors, np.float32)
    options = scheme.bits, int(scheme.has_zero_points), factors
    _quantize(*result, like, address_of(weight), inputs, indices, *options)
    return result


# The next functions work on one group of outputs for a chunk of inputs, in `weights`, fp32
# [TILE, CHUNK]. Each input has its own group word. Every inner loop runs along the inputs, which
# lets LLVM vectorize it.
_group_helper = helper(error_model="numpy", fastmath={"nnan", "nsz", "contract"})


@helper(inline="always")
def _nearest(unrounded: np.float32, bits: int) -> np.float32:
    """Round to the nearest unsigned value that has this many bits."""
    return min(max(np.rint(unrounded), np.float32(0)), np.float32((1 << bits) - 1))


@_group_helper
def _fit_zero_points(
    words: np.ndarray, weights: np.ndarray, group: int, bounds: np.ndarray, factor: np.float32
) -> None:
    """Propose 4-bit group words with zero points, given the `bounds` [2, CHUNK] of the weights.

    The weights are rounded to a grid that is `factor` times as wide as their range. The scale and
    the zero point are then fitted to the rounded values by least squares.
    """
    scratch, count, half = np.zeros((6, CHUNK), np.float32), TILE // GROUPS, np.float32(0.5)
    inverse, origin, value_sum, weight_sum = scratch[0], scratch[1], scratch[2], scratch[3]
    squares, products, low, high = scratch[4], scratch[5], bounds[0], bounds[1]
    for i in range(len(words)):
        inverse[i] = np.float32(15) / (factor * (high[i] - low[i]) + np.float32(1e-12))
        origin[i] = np.float32(7.5) - half * (high[i] + low[i]) * inverse[i]
    for output in range(group, TILE, GROUPS):
        for i in range(len(words)):
            weight = weights[output, i]
            value = _nearest(weight * inverse[i] + origin[i], 4)
            value_sum[i] += value
            weight_sum[i] += weight
            squares[i] += value * value
            products[i] += value * weight
    for i in range(len(words)):
        mean_value, mean_weight = (
            value_sum[i] / np.float32(count),
            weight_sum[i] / np.float32(count),
        )
        variance = squares[i] - value_sum[i] * mean_value
        scale = (products[i] - value_sum[i] * mean_weight) / max(variance, half)
        # The zero point cannot lie outside the grid, so the grid must reach from 0 to the mean.
        needed = max(
            mean_weight / max(mean_value, half), -mean_weight / (np.float32(15.75) - mean_value)
        )
        scale = min(max(max(scale, needed), np.float32(2.0**-30)), np.float32(1.9))
        quarters = np.int32(_nearest(np.float32(4) * (mean_value - mean_weight / scale), 6))
        # The zero point is the word's low bits, so the high bits bring the word nearest the scale.
        exact = (np.float32(scale).view(np.int32) >> SCALE_SHIFT) - SCALE_PREFIX
        words[i] = (exact - quarters + ZERO_POINT_MASK // 2) & ~ZERO_POINT_MASK | quarters


@_group_helper
def _round_group(
    values: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    group: int,
    words: np.ndarray,
    bits: int,
    has_zero_points: int,
) -> np.ndarray:
    """Round the weights to the grids of `words`, and return each input's sum of squared errors.

    `values` and `errors` receive the quantized values and their errors, in the shape of `weights`.
    """
    scratch = np.zeros((4, CHUNK), np.float32)
    scale, inverse, zero_point, total = scratch[0], scratch[1], scratch[2], scratch[3]
    for i in range(len(words)):
        scale[i], zero_point[i] = decode_group(np.int64(words[i]), bits, has_zero_points)
        inverse[i] = np.float32(1) / scale[i] if abs(scale[i]) > 1e-30 else np.float32(0)
    for output in range(group, TILE, GROUPS):
        for i in range(len(words)):
            value = _nearest(weights[output, i] * inverse[i] + zero_point[i], bits)
            error = weights[output, i] - (value - zero_point[i]) * scale[i]
            values[output, i], errors[output, i] = np.int32(value), error
            total[i] += error * error
    return total


@_group_helper
def _quantize_group(
    values: np.ndarray,
    errors: np.ndarray,
    best_words: np.ndarray,
    weights: np.ndarray,
    group: int,
    bits: int,
    has_zero_points: int,
    factors: np.ndarray,
) -> None:
    """Try a group word for each of the scheme's `factors`, and quantize with the best one.

    `best_words` [CHUNK] receives the words. `values` and `errors` are as in `_round_group`.
    """
    bounds, least_error = np.zeros((2, CHUNK), np.float32), np.zeros(CHUNK, np.float32)
    words, low, high = np.empty(CHUNK, np.uint16), bounds[0], bounds[1]
    for output in range(group, TILE, GROUPS):
        for i in range(len(words)):
            low[i], high[i] = min(low[i], weights[output, i]), max(high[i], weights[output, i])
    for attempt in range(len(factors)):
        if has_zero_points:
            _fit_zero_points(words, weights, group, bounds, factors[attempt])
        else:
            for i in range(len(words)):
                # The scale's sign maps the peak to the negative side, which has one more value.
                peak = low[i] if -low[i] > high[i] else high[i]
                simd.write(words, i, peak / np.float32(-(1 << (bits - 1))) * factors[attempt])
        error = _round_group(values, errors, weights, group, words, bits, has_zero_points)
        for i in range(len(words)):
            is_best = (attempt == 0) | (error[i] < least_error[i])
            least_error[i] = error[i] if is_best else least_error[i]
            best_words[i] = words[i] if is_best else best_words[i]
    _round_group(values, errors, weights, group, best_words, bits, has_zero_points)


@helper(fastmath={"reassoc"})
def _root_mean_square(weight: np.ndarray, start: int, count: int) -> np.float32:
    total = 0.0
    for i in range(start, start + count):
        total += np.float64(simd.read(weight, i)) ** 2
    return np.float32(np.sqrt(total / count))


@helper(error_model="numpy")
def _quantize_tiles(
    begin: int,
    end: int,
    values: np.ndarray,
    words: np.ndarray,
    output_scales: np.ndarray,
    weight: np.ndarray,
    residual_inputs: np.ndarray,
    bits: int,
    has_zero_points: int,
    factors: np.ndarray,
) -> None:
    """Fill the arrays of a `QuantizedWeight` for some tiles."""
    (outputs, inputs), base_block = weight.shape, np.empty((TILE, CHUNK), np.float32)
    base_chunks, errors = -(-inputs // CHUNK), np.empty((TILE, CHUNK), np.float32)
    output_factor = np.float32(_ZERO_POINT_OUTPUT_FACTOR if has_zero_points else 1)
    options = bits, has_zero_points, factors
    # This collects the quantization error of the base rows, which the residual rows then quantize.
    residuals = np.zeros((len(values) - base_chunks, TILE, CHUNK), np.float32)
    for tile in range(begin, end):
        first, last, collected = tile * TILE, min(outputs, (tile + 1) * TILE), 0
        for output in range(first, last):
            size = _root_mean_square(weight, output * inputs, inputs)
            simd.write(output_scales, output, output_factor * size)
        for chunk in range(len(values)):
            start, block = chunk * CHUNK, base_block
            if chunk >= base_chunks:
                block = residuals[chunk - base_chunks]
            else:
                block.fill(0)
                for output in range(first, last):
                    scale, normalized = simd.read(output_scales, output), block[output - first]
                    # An output whose scale is zero or not finite keeps quantized values of zero.
                    for i in range(min(CHUNK, inputs - start) if 0 < abs(scale) < np.inf else 0):
                        normalized[i] = simd.read(weight, output * inputs + start + i) / scale
            for group in range(GROUPS):
                results = values[chunk, tile], errors, words[chunk, tile, group]
                _quantize_group(*results, block, group, *options)
            while collected < len(residual_inputs) and residual_inputs[collected] < start + CHUNK:
                target, column = residuals[collected // CHUNK], residual_inputs[collected] - start
                for output in range(TILE):
                    target[output, collected % CHUNK] = errors[output, column]
                collected += 1


@kernel
def _quantize(
    values: np.ndarray,
    words: np.ndarray,
    output_scales: np.ndarray,
    like: np.ndarray,
    weight_address: int,
    inputs: int,
    *args: Any,
) -> None:
    """Run `_quantize_tiles` on all tiles. `args` has the last four of its arguments."""
    weight = carray(simd.pointer(weight_address, like), (len(output_scales), inputs))
    parallel_for(_quantize_tiles, values.shape[1], (values, words, output_scales, weight, *args))


def allocate(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate memory for weights.

    numpy asks the system for huge pages, which save a page walk for each row that a kernel reads.

    Args:
        shape: The shape of the array, in bytes.

    Returns:
        An uninitialized uint8 array that starts at a cache line.
    """
    memory = np.empty(math.prod(shape) + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: math.prod(shape)].reshape(shape)


def pack_into(
    rows: np.ndarray, weight: Array, like: np.ndarray, scheme: Scheme, residual_inputs: np.ndarray
) -> np.ndarray:
    """Quantize a weight matrix, and write it as packed rows.

    Args:
        rows: Receives the packed rows, as uint8 in the shape that `packed_shape` gives.
        weight: The weights, contiguous [outputs, inputs].
        like: The dtype carrier of the weights.
        scheme: The quantization scheme.
        residual_inputs: The inputs that get a residual row, in rising order. This lists all inputs,
            or none, if the scheme gives a residual row to all or to none.

    Returns:
        The output scales, bf16 as uint16 [outputs].
    """
    all_output_scales, inputs = [], weight.shape[1]
    slab_size, base_chunks = _OUTPUTS_PER_THREAD * thread_count(), math.ceil(inputs / CHUNK)
    for first in range(0, len(weight), slab_size):
        slab, offset = weight[first : first + slab_size], first // TILE * TILE_BYTES[scheme.bits]
        values, group_words, output_scales = quantize_weight(slab, like, scheme, residual_inputs)
        _pack(rows[:inputs], offset, values[:base_chunks], group_words[:base_chunks], scheme.bits)
        _pack(rows[inputs:], offset, values[base_chunks:], group_words[base_chunks:], scheme.bits)
        all_output_scales.append(output_scales)
    return np.concatenate(all_output_scales)


@helper
def _pack_tile(
    rows: np.ndarray, offset: int, values: np.ndarray, group_words: np.ndarray, bits: int
) -> None:
    """Write one tile at byte `offset` of each row, from `values` [TILE, CHUNK] and group words."""
    words = np.zeros((TILE * bits // 16, CHUNK), np.uint16)
    for output in range(TILE):
        word, shift = FIELD_POSITIONS[bits // 8, output]
        for i in range(CHUNK):
            words[word, i] |= np.uint16(np.int32(values[output, i]) << np.int32(shift))
    for i in range(len(rows)):
        address = np.int64(rows.ctypes.data) + i * rows.shape[1] + offset
        tile_words = carray(simd.pointer(address, words), len(words))
        tile_groups = carray(simd.pointer(address + 2 * len(words), group_words), GROUPS)
        for word in range(len(words)):
            tile_words[word] = words[word, i]
        for group in range(GROUPS):
            tile_groups[group] = group_words[group, i]


@helper
def _pack_chunks(
    begin: int,
    end: int,
    rows: np.ndarray,
    offset: int,
    values: np.ndarray,
    group_words: np.ndarray,
    bits: int,
) -> None:
    """Do the work of `_pack` for some chunks of rows."""
    for chunk in range(begin, end):
        chunk_rows = rows[chunk * CHUNK : (chunk + 1) * CHUNK]
        for tile in range(values.shape[1]):
            tile_offset = offset + row_bytes(tile * TILE, bits)
            _pack_tile(chunk_rows, tile_offset, values[chunk, tile], group_words[chunk, tile], bits)


@kernel
def _pack(
    rows: np.ndarray, offset: int, values: np.ndarray, group_words: np.ndarray, bits: int
) -> None:
    """Write a `QuantizedWeight`'s values and group words into `rows`, from byte `offset` on."""
    parallel_for(_pack_chunks, len(values), (rows, offset, values, group_words, bits))
