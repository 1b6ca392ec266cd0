"""The dense GEMM for prefill on a CPU, which reads each weight once for many tokens.

It applies no mask and skips no weights. The work is blocked for the CPU's caches in this way:

1. The inputs are cut into blocks of `DEPTH` channels, and each token's block is quantized to int16.
2. A thread takes a span of the tokens and a slab of a few tiles of outputs, and keeps their sums.
3. For each input block and tile, the thread unpacks the weights into a panel (a packed weight block
   of int16 that stays in the CPU's cache), and multiplies all of the span's tokens by that panel.

Where `suits_int8` allows it, a token's block is quantized to int8 instead, if it has no outlier.
The panel is first multiplied by the blocks of int16, and is then narrowed for those of int8.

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
# The quantized inputs have a first axis for these two precisions. A token's block uses one of them,
# and has a scale of 0 in the other.
_INT16, _INT8 = range(2)
# A block takes int8 only if its peak is at most this multiple of the RMS of its inputs that have no
# residual row. Those inputs set the error of int4+, and that of int8 is then about half of it or
# less. The multiple is above 16, so that a peak at such an input is always allowed.
_MAX_INT8_PEAK = 17.0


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
    """Say whether the GEMM may multiply a dense prompt by this masked matrix at 8 bits.

    It may for int4+ weights, whose own error is far larger, on a CPU with VNNI. These keep 16 bits:

    - A matrix whose mask skips nothing, or clips its inputs.
    - A matrix with less than one block of inputs, which would gain nothing.
    - A matrix without zero points. It is from release 0.4.0, and keeps the logits that it gave.
    """
    is_large_int4_plus = matrix.second_inputs is not None and matrix.inputs >= DEPTH
    is_only_masked = matrix.residual_threshold > 0 and matrix.bound == math.inf
    if not (simd.HAS_VNNI and is_large_int4_plus and is_only_masked):
        return False
    return ctypes.c_int16.from_address(address_of(matrix.scales)).value < 0


@helper(error_model="numpy", fastmath={"reassoc", "contract"})
def _quantize_block(
    int16: np.ndarray, int8: np.ndarray, x: np.ndarray, start: int, count: int, is_plain: np.ndarray
) -> tuple[np.float32, np.float32]:
    """Quantize `count` inputs from the flat index `start` of x into one of two arrays.

    Both arrays have `DEPTH` words, but `int8` is filled with bytes and with `INT8_CORRECTION`.
    `is_plain` is 1 at each input that has no residual row, and all 0 if int8 is not allowed.

    Returns:
        For each array, the scale that turns its integers back into the inputs, or 0 if it is
        unused. The first is NaN if any input is not finite.
    """
    # The peak starts at 2**-100, so that nothing is divided by zero.
    peak_bits, zero = np.int32(0x0D800000), np.float32(0)
    for i in range(count):
        # Magnitudes are ordered like their bit patterns, among which NaN's is the largest.
        bits = np.float32(simd.read(x, start + i)).view(np.int32)
        peak_bits = max(peak_bits, np.int32(bits & 0x7FFFFFFF))
    peak = np.int32(peak_bits).view(np.float32)
    if not peak < np.inf:
        return np.float32(np.nan), zero
    squares, plain_squares, inverse = zero, zero, np.float32(1) / peak
    for i in range(count):
        relative = simd.read(x, start + i) * inverse
        squares += relative * relative
        plain_squares += relative * relative * is_plain[i]
    if plain_squares * _MAX_INT8_PEAK**2 > count:
        gain, values, total = np.float32(INT8_LIMIT) * inverse, int8.view(np.int8), np.int32(0)
        for i in range(count):
            value = np.int32(np.rint(simd.read(x, start + i) * gain))
            values[i], total = value, np.int32(total + value)
        values[count:DEPTH].fill(0)
        int8.view(np.int32)[INT8_CORRECTION] = -INT8_OFFSET * total
        return zero, np.float32(1) / gain
    # Each integer must stay within `INT16_LIMIT`, and the L2 norm of all of them within twice that.
    gain = np.float32(INT16_LIMIT) / max(np.float32(1), np.sqrt(squares) / np.float32(2)) * inverse
    for i in range(count):
        int16[i] = np.int32(np.rint(simd.read(x, start + i) * gain))
    int16[count:].fill(0)
    return np.float32(1) / gain, zero


@helper
def _quantize_tokens(
    begin: int,
    end: int,
    quantized: np.ndarray,
    scales: np.ndarray,
    x: np.ndarray,
    is_plain: np.ndarray,
) -> None:
    """Quantize some tokens of `x` [tokens, inputs].

    `quantized` is int16 [precisions, input blocks, padded tokens, DEPTH], and `scales` has its
    first three axes. `is_plain` [inputs] is as in `_quantize_block`.
    """
    inputs = x.shape[1]
    for token in range(begin, end):
        for block in range(quantized.shape[1]):
            first, rows = (
                block * DEPTH,
                (quantized[_INT16, block, token], quantized[_INT8, block, token]),
            )
            source = x, token * inputs + first, min(DEPTH, inputs - first), is_plain[first:]
            scales[_INT16, block, token], scales[_INT8, block, token] = _quantize_block(
                *rows, *source
            )


@helper(inline="always")
def _is_used(scales: np.ndarray) -> bool:
    """Say whether any of these tokens' blocks has a scale other than 0."""
    is_used = False
    for i in range(len(scales)):
        is_used |= scales[i] != 0
    return is_used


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
    is_int8: bool,
) -> None:
    """Add `x @ panel` to the sums, and meanwhile prefetch the weights of the next panel.

    Args:
        sums: The slab's sums, fp32 [tokens, _STRIDE].
        first_column: The column of `sums` that the panel's first output belongs to.
        panel: The int16 weights, laid out as `emit_panel` describes.
        scales: The panel's scale for each output, fp32 [TILE].
        x: One block of quantized inputs, as pairs of int16, [an even number of tokens, PAIRS].
        x_scales: The scale of each token's block. Where it is 0, the block may hold anything.
        shape: The numbers of inputs and outputs that the panel really has.
        rows: The packed matrix, uint8 [rows, bytes].
        next_tile: The offsets in `rows` of the first and the last byte of the next panel's first
            tile, and for each of that panel's inputs, the distance in bytes to its residual row.
        is_int8: Whether `x` holds 8-bit inputs. The panel is then narrowed to match.
    """
    (count, outputs), (first_byte, last_byte, to_residual) = shape, next_tile
    for column in range(0, outputs if is_int8 else 0, COLUMNS):
        gemm_instructions.narrow_panel(((panel, column * PAIRS), (scales, column), -(-count // 2)))
    # The prefetches are spread evenly over the calls of the microkernel.
    calls = -(-len(x) // TOKENS) * -(-outputs // COLUMNS)
    rows_per_call, fetched, token = -(-len(to_residual) // calls), 0, 0
    while token < len(x):
        has_six = token + TOKENS <= len(x)
        is_used = _is_used(x_scales[token : token + (TOKENS if has_six else 2)])
        for column in range(0, outputs if is_used else 0, COLUMNS):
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
    for block in range(x.shape[1]):
        first = block * DEPTH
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
            elif block + 1 < x.shape[1]:
                next_byte = (first + DEPTH) * stride + first_tile * tile_size
            else:
                next_byte = end_tile * tile_size
            ahead = next_byte, next_byte + tile_size - 1, to_residual[next_byte // stride :][:DEPTH]
            column = (tile - first_tile) * TILE
            for precision in range(len(x)):
                block_scales = x_scales[precision, block, first_token:end_token]
                operands = panel, scales, x[precision, block, first_token:end_token], block_scales
                if _is_used(block_scales):
                    _add_panel(sums, column, *operands, shape, rows, ahead, precision == _INT8)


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
    tokens, tiles = x.shape[2], -(-matrix.outputs // TILE)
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
def prefill_gemm(
    out: np.ndarray,
    first_column: int,
    x: np.ndarray,
    matrix: np.record,
    like: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Compute `x @ weight + bias`, without a mask.

    Args:
        out: Receives the result in some of its columns, [tokens, columns].
        first_column: The column of `out` at which the result starts.
        x: The inputs, [tokens, inputs], or [tokens, rows] as in `prefill_linear`.
        matrix: The `MATRIX` record.
        like: The dtype carrier of float weights and of biases.
        pool: The thread pool.
    """
    tokens, inputs = x.shape
    is_plain = np.full(inputs, np.float32(matrix.takes_int8))
    for row in range(inputs, matrix.row_count if matrix.takes_int8 else 0):
        is_plain[input_of_row(matrix, row, inputs)] = 0
    # The microkernel takes six tokens or two, so their number is padded to be even.
    shape = 2, -(-inputs // DEPTH), tokens + tokens % 2
    quantized, x_scales = np.empty((*shape, DEPTH), np.int16), np.zeros(shape, np.float32)
    run_on_pool(pool, _quantize_tokens, tokens, (quantized, x_scales, x, is_plain))
    slabs = -(-shape[2] // _SPAN) * -(-matrix.outputs // TILE) // _SLAB
    chunks = pool[THREADS] * max(1, min(CHUNKS_PER_THREAD, slabs // pool[THREADS]))
    args = chunks, out, first_column, quantized.view(np.int32), x_scales, matrix, inputs, like
    run_on_pool(pool, _multiply_tiles, chunks, args)


@helper
def _gemm_region(_: int, __: int, arguments: tuple[Any, ...], pool: np.ndarray) -> None:
    """Run `prefill_gemm` as the body of a parallel region."""
    out, x, matrices, like = arguments
    # numba would compile a separate variant of the GEMM for a literal 0.
    prefill_gemm(out, np.int64(0), x, matrices[0], like, pool)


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
        is_int8: Whether 8 bits are allowed, as `suits_int8` says.
    """
    sizes, record = (math.prod(x.shape[:-1]), x.shape[-1]), matrix_record(matrix, is_int8)
    _linear_kernel(like, address_of(out), address_of(x), *sizes, thread_count(), address_of(record))
