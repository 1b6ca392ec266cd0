"""The dense GEMM for prefill on a CPU, which reads each weight once for many tokens.

It applies no mask and skips no weights. The work is blocked for the CPU's caches in this way:

1. The inputs are cut into blocks of `DEPTH` channels, and each token's block is quantized to int16.
2. A thread takes a span of the tokens and a slab of a few tiles of outputs, and keeps their sums.
3. For each input block and tile, the thread unpacks the weights into a panel (a packed weight block
   of int16 that stays in the CPU's cache), and multiplies all of the span's tokens by that panel.

Where `suits_int8` allows it, the blocks are quantized to int8 instead, and each panel is narrowed
to match. An outlier would leave the rest of its block too few of the 255 levels. So, as in
LLM.int8(), outliers are taken out of their blocks, and are multiplied one by one by the panel
before it is narrowed.

gemm_instructions.py has the inner loops, and says how much either quantization loses.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine import gemm_instructions
from sparsecal._engine.decoder import Array, Matrix, address_of
from sparsecal._engine.gemm_instructions import (
    COLUMNS,
    DEPTH,
    INT8_CORRECTION,
    INT8_LIMIT,
    INT8_OFFSET,
    INT16_LIMIT,
    PAIRS,
    TOKENS,
)
from sparsecal._engine.gemv import (
    RECORDS,
    aligned_floats,
    input_of_row,
    matrix_record,
    packed_rows,
    zero_points_flag,
)
from sparsecal._engine.tiles import BF16, TILE, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import CHUNKS_PER_THREAD, THREADS, new_pool, parallel_region, run_on_pool
from sparsecal._jit.threads import thread_count

# From this many unmasked tokens on, the GEMM is faster than the GEMV.
MIN_TOKENS = 4
# A span has this many tokens, and a slab this many tiles. A thread keeps the sums of one span and
# one slab while it goes through all the inputs.
_SPAN, _SLAB = 84 * TOKENS, 4
# The rows of those sums are padded, since at a power of two they would compete for cache lines.
_STRIDE = _SLAB * TILE + 16
# An input is an outlier if it is above this multiple of its block's mean magnitude. So a block has
# fewer than `DEPTH / _OUTLIER_MULTIPLE` of them.
_OUTLIER_MULTIPLE = 12.0
# A token's block is an array of `PAIRS` int32 entries. At 8 bits, it has these in order:
#   the values        four in each entry, which fills half of the array
#   INT8_CORRECTION   the sum that cancels the weights' offset
#   _OUTLIER_COUNT    the number of outliers
#   _OUTLIER_SCALE    their scale, as fp32
#   from _OUTLIERS    two entries for each outlier: the index of its pair of inputs, and that pair
#                     as int16, with 0 for the other input
_OUTLIER_COUNT, _OUTLIER_SCALE, _OUTLIERS = range(INT8_CORRECTION + 1, INT8_CORRECTION + 4)
assert _OUTLIERS + 2 * DEPTH / _OUTLIER_MULTIPLE <= PAIRS, "a block has no room for its outliers"


def supports(like: np.ndarray) -> bool:
    """Say whether the GEMM supports a model's dtype on this CPU.

    Args:
        like: The model's dtype carrier.

    Returns:
        True for 16-bit floats on a CPU with AVX2 or AVX-512. An fp32 model is not supported,
        because quantizing to int16 would lose precision that such a model otherwise keeps.
    """
    return like.itemsize == 2 and simd.REGISTER_LANES in gemm_instructions.COLUMNS_BY_LANES


def suits_int8(matrix: Matrix) -> bool:
    """Say whether the GEMM may multiply a dense prompt by this matrix at 8 bits.

    It may for int4+ weights, whose own error is far larger, on a CPU with VNNI. These keep 16 bits:

    - A layer without a mask. Scoring must follow the same rule as the engine, and scoring learns
      from a layer's mask which tokens belong to the prompt.
    - An output head with a `residual_mean_factor`, which the engine never gives to the GEMM.
    - A layer that clips. The engine then gives the GEMM a value for each row, and scoring one for
      each input, so the two would quantize different blocks.
    - A matrix with less than one block of inputs, which would gain nothing.
    - A matrix without zero points. It is from release 0.4.0, and keeps the logits that it gave.
    """
    is_large_int4_plus = matrix.second_inputs is not None and matrix.inputs >= DEPTH
    is_plain = not matrix.residual_mean_factor and matrix.bound == math.inf
    if not (simd.HAS_VNNI and is_large_int4_plus and matrix.has_mask and is_plain):
        return False
    # Negative scales mark a matrix with zero points.
    return ctypes.c_int16.from_address(address_of(matrix.scales)).value < 0


@helper
def _peak_magnitude(values: np.ndarray) -> np.float32:
    """Return the largest magnitude, or NaN if there is one. It is at least 2**-100, and never 0."""
    peak_bits = np.int32(0x0D800000)
    for i in range(len(values)):
        # Magnitudes are ordered like their bit patterns, among which NaN's is the largest.
        peak_bits = max(peak_bits, np.int32(np.float32(values[i]).view(np.int32) & 0x7FFFFFFF))
    return np.int32(peak_bits).view(np.float32)


@helper(error_model="numpy", fastmath={"reassoc", "contract"})
def _quantize_to_int16(out: np.ndarray, values: np.ndarray, peak: np.float32) -> np.float32:
    """Quantize a block's finite values into the int16 array `out`, and return their scale."""
    squares, inverse = np.float32(0), np.float32(1) / peak
    for i in range(len(values)):
        relative = values[i] * inverse
        squares += relative * relative
    # Each integer must stay within `INT16_LIMIT`, and the L2 norm of all of them within twice that.
    gain = np.float32(INT16_LIMIT) / max(np.float32(1), np.sqrt(squares) / np.float32(2)) * inverse
    for i in range(len(values)):
        out[i] = np.int32(np.rint(values[i] * gain))
    return np.float32(1) / gain


@helper(error_model="numpy", fastmath={"reassoc", "contract"})
def _quantize_to_int8(out: np.ndarray, values: np.ndarray, peak: np.float32) -> np.float32:
    """Quantize a block's finite values to int8, into the memory of `out`, and return their scale.

    The outliers go into entries of their own, and are set to 0 in `values`.
    """
    entries, limit = out.view(np.int32), peak
    # A huge outlier raises the mean, and would hide others. So the second round clips it.
    for _ in range(2):
        magnitudes = np.float32(0)
        for i in range(len(values)):
            magnitudes += min(abs(values[i]), limit)
        limit = min(limit, magnitudes * np.float32(_OUTLIER_MULTIPLE / len(values)))
    count, gain = 0, np.float32(INT16_LIMIT) / peak
    for i in range(len(values) if limit < peak else 0):
        if abs(values[i]) > limit:
            entry = _OUTLIERS + 2 * count
            entries[entry], out[2 * entry + 2 + i % 2] = i // 2, np.int32(np.rint(values[i] * gain))
            values[i], count = 0, count + 1
    entries[_OUTLIER_COUNT], out.view(np.float32)[_OUTLIER_SCALE] = count, np.float32(1) / gain

    gain = np.float32(INT8_LIMIT) / (_peak_magnitude(values) if count else peak)
    integers, total = out.view(np.int8), np.int32(0)
    for i in range(len(values)):
        integer = np.int32(np.rint(values[i] * gain))
        integers[i], total = integer, np.int32(total + integer)
    entries[INT8_CORRECTION] = -INT8_OFFSET * total
    return np.float32(1) / gain


@helper
def _quantize_tokens(
    begin: int, end: int, quantized: np.ndarray, scales: np.ndarray, x: np.ndarray, is_int8: int
) -> None:
    """Quantize some tokens of `x` [tokens, inputs], padding with zeros.

    `quantized` is int16 [input blocks, padded tokens, DEPTH], and `scales` has its first two axes.
    A block's scale turns its integers back into the inputs. It is NaN if any input is not finite.
    """
    (tokens, inputs), buffer = x.shape, np.empty(DEPTH, np.float32)
    for token in range(begin, end):
        for block in range(len(quantized)):
            out, first = quantized[block, token], block * DEPTH
            values = buffer[: min(DEPTH, inputs - first) if token < tokens else 0]
            for i in range(len(values)):
                values[i] = simd.read(x, token * inputs + first + i)
            out.fill(0)
            peak = _peak_magnitude(values)
            if not peak < np.inf:
                scales[block, token] = np.nan
            elif is_int8 and len(values):
                scales[block, token] = _quantize_to_int8(out, values, peak)
            else:
                scales[block, token] = _quantize_to_int16(out, values, peak)


@helper
def _add_outliers(
    sums: np.ndarray,
    first_column: int,
    panel: np.ndarray,
    scales: np.ndarray,
    x: np.ndarray,
    outputs: int,
) -> None:
    """Add each outlier in blocks of int8, times its int16 weights. This serves `_add_panel`."""
    as_floats = x.view(np.float32)
    for token in range(len(x)):
        for entry in range(_OUTLIERS, _OUTLIERS + 2 * x[token, _OUTLIER_COUNT], 2):
            inputs = (x, token * PAIRS + entry + 1), (as_floats, token * PAIRS + _OUTLIER_SCALE)
            for column in range(0, outputs, COLUMNS):
                weights = (panel, column * PAIRS + x[token, entry] * COLUMNS), (scales, column)
                target = sums, token * _STRIDE + first_column + column
                gemm_instructions.add_one_token((target, _STRIDE, *weights, *inputs, np.int64(1)))


@helper
def _add_panel(
    sums: np.ndarray,
    first_column: int,
    panel: np.ndarray,
    scales: np.ndarray,
    x: np.ndarray,
    x_scales: np.ndarray,
    shape: tuple[int, int],
    rows: np.ndarray,
    next_tile: tuple[int, int, np.ndarray],
    is_int8: int,
) -> None:
    """Add `x @ panel` to the sums, and meanwhile prefetch the weights of the next panel.

    Args:
        sums: The slab's sums, fp32 [tokens, _STRIDE].
        first_column: The column of `sums` that the panel's first output belongs to.
        panel: The int16 weights, laid out as `emit_panel` describes.
        scales: The panel's scale for each output, fp32 [TILE].
        x: One block of quantized inputs, as int32 entries, [an even number of tokens, PAIRS].
        x_scales: The scale of each token's block.
        shape: The numbers of inputs and outputs that the panel really has.
        rows: The packed matrix, uint8 [rows, bytes].
        next_tile: The offsets in `rows` of the first and the last byte of the next panel's first
            tile, and for each of that panel's inputs, the distance in bytes to its residual row.
        is_int8: 1 if `x` holds 8-bit inputs. The panel is then narrowed to match.
    """
    (count, outputs), (first_byte, last_byte, to_residual) = shape, next_tile
    if is_int8:
        _add_outliers(sums, first_column, panel, scales, x, outputs)
        for column in range(0, outputs, COLUMNS):
            strip = (panel, column * PAIRS), (scales, column)
            gemm_instructions.narrow_panel((*strip, -(-count // 2)))
    # The prefetches are spread evenly over the calls of the microkernel.
    calls = -(-len(x) // TOKENS) * -(-outputs // COLUMNS)
    rows_per_call, fetched, token = -(-len(to_residual) // calls), 0, 0
    while token < len(x):
        has_six = token + TOKENS <= len(x)
        for column in range(0, outputs, COLUMNS):
            for row in range(fetched, min(fetched + rows_per_call, len(to_residual))):
                for byte in range(first_byte, last_byte + 64, 64):
                    offset = row * rows.shape[1] + min(byte, last_byte)
                    simd.prefetch(rows, offset)
                    simd.prefetch(rows, offset + to_residual[row])
            fetched += rows_per_call
            weights = (panel, column * PAIRS), (scales, column)
            inputs = (x, token * PAIRS), (x_scales, token), -(-count // (4 if is_int8 else 2))
            arguments = (sums, token * _STRIDE + first_column + column), _STRIDE, *weights, *inputs
            if is_int8 and has_six:
                gemm_instructions.add_six_int8_tokens(arguments)
            elif is_int8:
                gemm_instructions.add_two_int8_tokens(arguments)
            elif has_six:
                gemm_instructions.add_six_tokens(arguments)
            else:
                gemm_instructions.add_two_tokens(arguments)
        token += TOKENS if has_six else 2


@helper
def _sum_slab(
    sums: np.ndarray,
    x: np.ndarray,
    x_scales: np.ndarray,
    span: tuple[int, int],
    matrix: np.record,
    inputs: int,
    like: np.ndarray,
    slab: tuple[int, int],
) -> None:
    """Fill `sums` for a span of tokens and a slab of tiles, each given as (start, end)."""
    (first_token, end_token), (first_tile, end_tile) = span, slab
    rows, to_residual = packed_rows(matrix), np.zeros(inputs if matrix.bits else 0, np.int64)
    stride, tile_size = rows.shape[1], row_bytes(TILE, matrix.bits)
    for row in range(inputs, len(rows)):
        base_row = input_of_row(matrix, row, inputs)
        to_residual[base_row] = (row - base_row) * stride
    floats = carray(simd.pointer(matrix.rows, like), 0)
    strides = (1, inputs) if matrix.is_output_major else (matrix.outputs, 1)
    panel, scales = aligned_floats(TILE * PAIRS).view(np.int32), np.empty(TILE, np.float32)
    sums[: end_token - first_token].fill(0)
    for block in range(len(x)):
        first = block * DEPTH
        block_x, block_scales = x[block, first_token:end_token], x_scales[block, first_token:]
        for tile in range(first_tile, end_tile):
            shape = min(DEPTH, inputs - first), min(TILE, matrix.outputs - tile * TILE)
            byte = first * stride + tile * tile_size
            args = (panel, 0), (scales, 0), (rows, byte), stride, shape[0], (to_residual, first)
            if matrix.bits == 8:
                gemm_instructions.unpack_int8((*args, zero_points_flag(matrix)))
            elif matrix.bits:
                gemm_instructions.unpack_int4((*args, zero_points_flag(matrix)))
            else:
                start = first * strides[0] + tile * TILE * strides[1]
                gemm_instructions.panel_from_floats(panel, scales, floats, start, shape, strides)
            # After this tile comes the slab's next tile, the next input block, or the next slab.
            if tile + 1 < end_tile:
                next_byte = byte + tile_size
            elif block + 1 < len(x):
                next_byte = (first + DEPTH) * stride + first_tile * tile_size
            else:
                next_byte = end_tile * tile_size
            ahead = next_byte, next_byte + tile_size - 1, to_residual[next_byte // stride :][:DEPTH]
            column = (tile - first_tile) * TILE
            operands = panel, scales, block_x, block_scales
            _add_panel(sums, column, *operands, shape, rows, ahead, matrix.takes_int8)


@helper
def _write_outputs(
    out: np.ndarray, sums: np.ndarray, matrix: np.record, first: int, like: np.ndarray
) -> None:
    """Write one token's sums to `out`, with any scales and bias of the outputs from `first` on."""
    scales = carray(simd.pointer(matrix.scales, BF16), 0)
    bias = carray(simd.pointer(matrix.bias, like), 0)
    for i in range(len(out) if matrix.scales else 0):
        sums[i] *= simd.read(scales, first + i)
    for i in range(len(out) if matrix.bias else 0):
        sums[i] += simd.read(bias, first + i)
    for i in range(len(out)):
        simd.write(out, i, sums[i])


@helper
def _multiply_tiles(
    begin: int,
    end: int,
    chunks: int,
    out: np.ndarray,
    first_column: int,
    x: np.ndarray,
    x_scales: np.ndarray,
    matrix: np.record,
    inputs: int,
    like: np.ndarray,
) -> None:
    """Compute the chunks from `begin` to `end` of the output, out of `chunks` in all.

    A chunk is a range of tasks, and a task is one tile for one span of the tokens. Consecutive
    tasks of the same span are computed together, as one slab.
    """
    tokens, tiles = x.shape[1], -(-matrix.outputs // TILE)
    tasks, span_tokens = -(-tokens // _SPAN) * tiles, min(tokens, _SPAN)
    sums = aligned_floats(span_tokens * _STRIDE).reshape(span_tokens, _STRIDE)
    task, end_task = tasks * begin // chunks, tasks * end // chunks
    while task < end_task:
        span_index, tile = divmod(task, tiles)
        slab = tile, min(tile + min(_SLAB, end_task - task), tiles)
        span = span_index * _SPAN, min(tokens, (span_index + 1) * _SPAN)
        _sum_slab(sums, x, x_scales, span, matrix, inputs, like, slab)
        first, last = slab[0] * TILE, min(matrix.outputs, slab[1] * TILE)
        for token in range(span[0], min(len(out), span[1])):
            token_out = out[token, first_column + first : first_column + last]
            _write_outputs(token_out, sums[token - span[0]], matrix, first, like)
        task += slab[1] - slab[0]


@helper
def quantize_inputs(x: np.ndarray, is_int8: int, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantize x [tokens, inputs] for `prefill_gemm`, and return the blocks and their scales."""
    # The microkernel takes six tokens or two, so their number is padded to be even.
    shape = -(-x.shape[1] // DEPTH), len(x) + len(x) % 2
    quantized, scales = np.empty((*shape, DEPTH), np.int16), np.empty(shape, np.float32)
    run_on_pool(pool, _quantize_tokens, shape[1], (quantized, scales, x, is_int8))
    return quantized.view(np.int32), scales


@helper
def prefill_gemm(
    out: np.ndarray,
    first_column: int,
    x: tuple[np.ndarray, np.ndarray],
    inputs: int,
    matrix: np.record,
    like: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Compute `x @ weight + bias`, without a mask.

    Args:
        out: Receives the result in some of its columns, [tokens, columns].
        first_column: The column of `out` at which the result starts.
        x: The result of `quantize_inputs`, at the precision that the matrix takes.
        inputs: The number of a token's values: the matrix's inputs, or its rows as in
            `prefill_linear`.
        matrix: The `MATRIX` record.
        like: The dtype carrier of float weights and of biases.
        pool: The thread pool.
    """
    slabs = -(-len(out) // _SPAN) * -(-matrix.outputs // TILE) // _SLAB
    chunks = pool[THREADS] * max(1, min(CHUNKS_PER_THREAD, slabs // pool[THREADS]))
    args = chunks, out, first_column, *x, matrix, inputs, like
    run_on_pool(pool, _multiply_tiles, chunks, args)


@helper
def _gemm_region(_: int, __: int, arguments: tuple[Any, ...], pool: np.ndarray) -> None:
    """Run `prefill_gemm` as the body of a parallel region."""
    out, x, matrices, like = arguments
    quantized = quantize_inputs(x, matrices[0].takes_int8, pool)
    # numba would compile a separate variant of the GEMM for a literal 0.
    prefill_gemm(out, np.int64(0), quantized, x.shape[1], matrices[0], like, pool)


@kernel
def _linear_kernel(
    like: np.ndarray,
    out_address: int,
    x_address: int,
    tokens: int,
    inputs: int,
    threads: int,
    record_address: int,
) -> None:
    """Do the work of `prefill_linear`."""
    matrices = carray(simd.pointer(record_address, RECORDS), 1)
    x, pool = carray(simd.pointer(x_address, like), (tokens, inputs)), new_pool(threads)
    out = carray(simd.pointer(out_address, like), (tokens, matrices[0].outputs))
    parallel_region(pool, _gemm_region, 1, ((out, x, matrices, like), pool))


def prefill_linear(
    out: Array, x: Array, matrix: Matrix, like: np.ndarray, is_int8: bool = False
) -> None:
    """Compute one linear layer for any number of tokens, without a mask.

    No argument is checked. The dtype must be one that the GEMM supports on this CPU.

    Args:
        out: Receives the result, contiguous [..., outputs].
        x: The inputs, contiguous. If `x` is [..., inputs], every input multiplies both its base row
            and any residual row. If it is [..., rows], each row is multiplied by its own value.
        matrix: The layer's weights and bias. Float weights may be input-major or output-major.
        like: The dtype carrier of `out`, `x`, the bias and any float weights.
        is_int8: Whether to multiply at 8 bits. The caller must have checked `suits_int8`.
    """
    sizes, record = (math.prod(x.shape[:-1]), x.shape[-1]), matrix_record(matrix, is_int8)
    _linear_kernel(like, address_of(out), address_of(x), *sizes, thread_count(), address_of(record))
