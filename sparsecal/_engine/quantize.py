"""Quantizes a weight matrix, and packs the result into the tiles that tiles.py describes."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from sparsecal._engine.decoder import Array, address_of
from sparsecal._engine.tiles import FIELD_POSITIONS, GROUPS, TILE, TILE_BYTES, row_bytes, tile_count
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for, thread_count
from sparsecal._schemes import Scheme

# This many inputs are quantized at a time, since one tile of them in fp32 fits the L1 cache.
CHUNK = 64
# `pack_into` quantizes this many outputs per thread at a time. That limits its temporary memory,
# since each quantized value takes a whole byte until it is packed.
_OUTPUTS_PER_THREAD = 8 * TILE


class QuantizedWeight(NamedTuple):
    """A quantized weight matrix before it is packed.

    A weight is `value * group_scale[output % GROUPS] * output_scale`, summed over its input's base
    row and any residual row. The rows are held in chunks of `CHUNK`, and the residual rows begin a
    chunk of their own.

    Attributes:
        values: The quantized values, int8 [chunks, tiles, TILE, CHUNK].
        group_scales: bf16 as uint16, [chunks, tiles, GROUPS, CHUNK].
        output_scales: bf16 as uint16, [outputs].
    """

    values: np.ndarray
    group_scales: np.ndarray
    output_scales: np.ndarray


def quantize_weight(
    weight: Array, like: np.ndarray, scheme: Scheme, residual_inputs: np.ndarray
) -> QuantizedWeight:
    """Quantize a weight matrix.

    An output's scale is the root mean square of its weights, so that outputs of very different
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
        np.empty((chunks, tile_count(outputs), TILE, CHUNK), np.int8),
        np.zeros((chunks, tile_count(outputs), GROUPS, CHUNK), np.uint16),
        np.empty(outputs, np.uint16),
    )
    indices, factors = residual_inputs.astype(np.int64), np.array(scheme.scale_factors, np.float32)
    _quantize(*result, like, address_of(weight), inputs, indices, scheme.bits, factors)
    return result


@helper(inline="always")
def _nearest(weight: np.float32, inverse_scale: np.float32, lowest: np.float32) -> np.float32:
    """Return a weight's quantized value, clamped to the range from `lowest` to `-lowest - 1`."""
    return min(max(np.rint(weight * inverse_scale), lowest), -lowest - np.float32(1))


@helper(error_model="numpy", fastmath={"nnan", "nsz", "contract"})
def _quantize_group(
    values: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
    group: int,
    bits: int,
    factors: np.ndarray,
) -> None:
    """Quantize one group of outputs for a chunk of inputs, each input with its own group scale.

    Every inner loop runs along the inputs, which lets LLVM vectorize it.

    Args:
        values: Receives the group's quantized values, [TILE, CHUNK].
        scales: Receives the group's scales, [GROUPS, CHUNK].
        weights: fp32 [TILE, CHUNK]. The group's weights are replaced by their quantization error.
        group: The index of the group.
        bits: The size of one quantized value.
        factors: The scheme's `scale_factors`.
    """
    lowest = np.float32(-(1 << (bits - 1)))
    scratch, candidates = np.zeros((4, CHUNK), np.float32), np.empty(CHUNK, np.uint16)
    peak, inverse, error, best_error = scratch[0], scratch[1], scratch[2], scratch[3]
    # Find each input's weight of the largest magnitude, with its sign.
    for output in range(group, TILE, GROUPS):
        for i in range(len(peak)):
            peak[i] = weights[output, i] if abs(weights[output, i]) > abs(peak[i]) else peak[i]
    # Try each candidate scale, rounded to bf16, and keep the one with the least squared error.
    for attempt in range(len(factors)):
        for i in range(len(peak)):
            # The scale's sign maps the peak to the negative side, which has one more value.
            simd.write(candidates, i, peak[i] / lowest * factors[attempt])
            scale = simd.read(candidates, i)
            inverse[i], error[i] = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0), 0
        for output in range(group, TILE, GROUPS):
            for i in range(len(peak)):
                weight = weights[output, i]
                diff = weight - _nearest(weight, inverse[i], lowest) * simd.read(candidates, i)
                error[i] += diff * diff
        for i in range(len(peak)):
            is_best = (attempt == 0) | (error[i] < best_error[i])
            best_error[i] = error[i] if is_best else best_error[i]
            scales[group, i] = candidates[i] if is_best else scales[group, i]
    # Quantize with the chosen scales.
    for i in range(len(peak)):
        scale = simd.read(scales, group * CHUNK + i)
        inverse[i] = np.float32(1) / scale if abs(scale) > 1e-30 else np.float32(0)
    for output in range(group, TILE, GROUPS):
        for i in range(len(peak)):
            value = _nearest(weights[output, i], inverse[i], lowest)
            values[output, i] = np.int32(value)
            weights[output, i] -= value * simd.read(scales, group * CHUNK + i)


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
    scales: np.ndarray,
    output_scales: np.ndarray,
    weight: np.ndarray,
    residual_inputs: np.ndarray,
    bits: int,
    factors: np.ndarray,
) -> None:
    """Fill the arrays of a `QuantizedWeight` for some tiles. `scales` has the group scales."""
    (outputs, inputs), base_block = weight.shape, np.empty((TILE, CHUNK), np.float32)
    base_chunks = -(-inputs // CHUNK)
    # This collects the quantization error of the base rows, which the residual rows then quantize.
    residuals = np.zeros((len(values) - base_chunks, TILE, CHUNK), np.float32)
    for tile in range(begin, end):
        first, last, collected = tile * TILE, min(outputs, (tile + 1) * TILE), 0
        for output in range(first, last):
            simd.write(output_scales, output, _root_mean_square(weight, output * inputs, inputs))
        for chunk in range(len(values)):
            start, block = chunk * CHUNK, base_block
            if chunk >= base_chunks:
                block = residuals[chunk - base_chunks]
            else:
                block.fill(0)
                for output in range(first, last):
                    scale, normalized = simd.read(output_scales, output), block[output - first]
                    # An output whose scale is zero or not finite keeps quantized values of zero.
                    for i in range(min(CHUNK, inputs - start) if 0 < scale < np.inf else 0):
                        normalized[i] = simd.read(weight, output * inputs + start + i) / scale
            for group in range(GROUPS):
                _quantize_group(
                    values[chunk, tile], scales[chunk, tile], block, group, bits, factors
                )
            while collected < len(residual_inputs) and residual_inputs[collected] < start + CHUNK:
                target, column = residuals[collected // CHUNK], residual_inputs[collected] - start
                for output in range(TILE):
                    target[output, collected % CHUNK] = block[output, column]
                collected += 1


@kernel
def _quantize(
    values: np.ndarray,
    scales: np.ndarray,
    output_scales: np.ndarray,
    like: np.ndarray,
    weight_address: int,
    inputs: int,
    *args: Any,
) -> None:
    """Run `_quantize_tiles` on all tiles. `args` has the last three of its arguments."""
    weight = carray(simd.pointer(weight_address, like), (len(output_scales), inputs))
    parallel_for(_quantize_tiles, values.shape[1], (values, scales, output_scales, weight, *args))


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
        values, scales, output_scales = quantize_weight(slab, like, scheme, residual_inputs)
        _pack(rows[:inputs], offset, values[:base_chunks], scales[:base_chunks], scheme.bits)
        _pack(rows[inputs:], offset, values[base_chunks:], scales[base_chunks:], scheme.bits)
        all_output_scales.append(output_scales)
    return np.concatenate(all_output_scales)


@helper
def _pack_tile(
    rows: np.ndarray, offset: int, values: np.ndarray, scales: np.ndarray, bits: int
) -> None:
    """Write one tile at byte `offset` of each row, from `values` [TILE, CHUNK] and group scales."""
    words, zero_point = np.zeros((TILE * bits // 16, CHUNK), np.uint16), np.int32(1 << (bits - 1))
    for output in range(TILE):
        word, shift = FIELD_POSITIONS[bits // 8, output]
        for i in range(CHUNK):
            words[word, i] |= np.uint16(
                (np.int32(values[output, i]) + zero_point) << np.int32(shift)
            )
    for i in range(len(rows)):
        address = np.int64(rows.ctypes.data) + i * rows.shape[1] + offset
        tile_words = carray(simd.pointer(address, words), len(words))
        tile_scales = carray(simd.pointer(address + 2 * len(words), scales), GROUPS)
        for word in range(len(words)):
            tile_words[word] = words[word, i]
        for group in range(GROUPS):
            tile_scales[group] = scales[group, i]


@helper
def _pack_chunks(
    begin: int,
    end: int,
    rows: np.ndarray,
    offset: int,
    values: np.ndarray,
    scales: np.ndarray,
    bits: int,
) -> None:
    """Do the work of `_pack` for some chunks of rows."""
    for chunk in range(begin, end):
        chunk_rows = rows[chunk * CHUNK : (chunk + 1) * CHUNK]
        for tile in range(values.shape[1]):
            tile_offset = offset + row_bytes(tile * TILE, bits)
            _pack_tile(chunk_rows, tile_offset, values[chunk, tile], scales[chunk, tile], bits)


@kernel
def _pack(rows: np.ndarray, offset: int, values: np.ndarray, scales: np.ndarray, bits: int) -> None:
    """Write a `QuantizedWeight`'s values and group scales into `rows`, from byte `offset` on."""
    parallel_for(_pack_chunks, len(values), (rows, offset, values, scales, bits))
