"""The sparse GEMV for decoding on a CPU, which never reads the weights of masked inputs.

Decoding is bound by memory bandwidth, so its time follows the bytes that it reads. Weights are
stored input-major, so each input owns one contiguous row, and `x @ weight` is the sum of the rows
that the mask keeps, each times its input. `sparse_gemv` computes that in these steps:

1. `mask_inputs` applies the threshold, and `list_kept` lists the rows whose input is not zero.
   The residual row of a large input is simply one more row in that list.
2. The list is cut into parts for the threads. `schedule` arranges each part into row blocks of
   `UNROLLED_ROWS` rows, so that the sums are loaded and stored once per block, and not per row.
3. `add_float_rows` or `add_packed_rows` adds the row blocks to the part's partial sums.
4. `_reduce_parts` adds up the partial sums, and applies the output scales and the biases.

Kernels take addresses, since making a numpy array from a tensor costs as much as a small matmul.
In `dense_bits`, bit t is set if token t is not masked.
"""

import math
from typing import Any

import numpy as np
from numba import carray
from numba.np.unsafe.ndarray import to_fixed_tuple

from sparsecal._engine import gemv_instructions
from sparsecal._engine.decoder import Array, Matrix, address_of
from sparsecal._engine.gemv_instructions import UNROLLED_ROWS
from sparsecal._engine.tiles import BF16, BYTES, GROUPS, INDICES, TILE, infer_bits, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import CHUNKS_PER_THREAD, THREADS, new_pool, parallel_region, run_on_pool
from sparsecal._jit.simd import LANES
from sparsecal._jit.threads import thread_count

# One call takes at most this many tokens. A row is read if any token keeps it, so more tokens would
# leave almost no rows to skip.
MAX_TOKENS = 8

# Prefetching runs this far ahead in each row of floats, and in each packed row. Prefetching a whole
# row block ahead is a tenth slower.
_FLOAT_PREFETCH_BYTES = 512
_PACKED_PREFETCH_BYTES = 720 if simd.HAS_DEEP_MISS_QUEUE else 300
# Packed rows are read in segments of this size, so that every token finds them in the L1 cache.
_SEGMENT_BYTES = 2400
# A part with fewer inputs than this costs more in partial sums than its thread saves.
_MIN_PART_INPUTS = 64
# A thread gets one part for every this many of its inputs, so that a faster core can take one over.
_INPUTS_PER_PART = 2048
# Fewer partial sums than this are added up faster by one thread than by several.
_SUMS_PER_CHUNK = 16384

# This is the dtype carrier for the counters of `Engine.count_skipped_weights`.
_COUNTERS = np.empty(0, np.int64)


def record_dtype(integers: str, floats: str) -> np.dtype:
    """Return a record dtype of int64 and then float64 fields, given space-separated names."""
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()])


# This record is the form in which compiled code reads a `Matrix`. Each array is given by its
# address, which is 0 for None. Fields that a `Matrix` does not have:
#   row_count        the number of base and residual rows
#   bits             the size of one quantized value, or 0 for float weights
#   is_output_major  1 if float weights lie as torch stores them, [outputs, inputs], which only the
#                    GEMM can read
#   counters         the address of two counters for `Engine.count_skipped_weights`, or 0
#   takes_int8       1 if the GEMM may round the inputs and the weights to 8 bits
MATRIX = record_dtype(
    "rows scales bias learned_bias second_inputs row_count outputs bits is_output_major counters "
    "takes_int8",
    "threshold bound residual_threshold residual_mean_factor",
)


# This is the dtype carrier for such records.
RECORDS = np.empty(0, MATRIX)


def matrix_record(matrix: Matrix, takes_int8: bool = False) -> np.ndarray:
    """Return an array of one `MATRIX` record. It does not keep the matrix's arrays alive."""
    _, rows, scales, bias, learned_bias, *limits, residual_inputs, _ = matrix
    outputs = matrix.outputs
    bits = 0 if scales is None else infer_bits(rows, outputs)
    addresses = map(address_of, (rows, scales, bias, learned_bias, residual_inputs))
    is_output_major = not (isinstance(rows, np.ndarray) or rows.is_contiguous())
    integers = *addresses, rows.shape[0], outputs, bits, is_output_major, 0, takes_int8
    return np.array([(*integers, *limits)], MATRIX)


@helper(inline="always")
def input_of_row(matrix: np.record, residual_row: int, inputs: int) -> int:
    """Return the input that a residual row belongs to. Residual rows are numbered from `inputs`."""
    if not matrix.second_inputs:
        return residual_row - inputs
    residual_inputs = carray(simd.pointer(matrix.second_inputs, INDICES), 0)
    # The list comes from a file, and the clamp keeps a damaged one from leading out of range.
    return min(int(residual_inputs[np.uint64(residual_row - inputs)]), inputs - 1)


@helper(inline="always")
def zero_points_flag(matrix: np.record) -> int:
    """Return 1 if a quantized matrix has zero points, and else 0: the sign bit of its scales."""
    flag: Any = np.int64(carray(simd.pointer(matrix.scales, BF16), 1)[0] >> 15)
    return flag


@helper(inline="always")
def packed_rows(matrix: np.record) -> np.ndarray:
    """Return a quantized matrix's rows as uint8 [rows, bytes]."""
    shape = matrix.row_count, row_bytes(matrix.outputs, matrix.bits)
    return carray(simd.pointer(matrix.rows, BYTES), shape)


@helper
def padded_outputs(matrices: np.ndarray) -> int:
    """Return the matrices' total number of outputs, after padding each matrix to whole tiles."""
    total = 0
    for index in range(len(matrices)):
        total += -(-matrices[index].outputs // TILE) * TILE
    return total


@helper
def aligned_floats(count: int) -> np.ndarray:
    """Return an uninitialized fp32 array that starts at a cache line, so no vector spans two."""
    memory = np.empty(count + 16, np.float32)
    return memory[-np.int64(memory.ctypes.data) // 4 % 16 :][:count]


@helper(fastmath={"reassoc"})  # Reassociation lets LLVM vectorize the sum.
def _mean_magnitude(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(values)):
        total += abs(values[i])
    return total / np.float32(len(values))


@helper
def mask_inputs(masked: np.ndarray, x: np.ndarray, matrix: np.record, dense_bits: int) -> None:
    """Fill `masked` [tokens, rows] with the value that multiplies each base and residual row.

    That value is the row's clipped input from `x` [tokens, inputs], or zero if the row is skipped.
    """
    inputs, bound, zero = x.shape[1], np.float32(matrix.bound), np.float32(0)
    for token in range(len(x)):
        source, base, residual = x[token], masked[token, :inputs], masked[token, inputs:]
        is_dense = (dense_bits >> token) & 1
        threshold = zero if is_dense else np.float32(matrix.threshold)
        for i in range(inputs):
            value = source[i]
            clipped = np.copysign(bound, value) if abs(value) > bound else value
            base[i] = zero if abs(value) < threshold else clipped
        threshold = zero if is_dense else np.float32(matrix.residual_threshold)
        if matrix.residual_mean_factor and not is_dense:
            threshold = np.float32(matrix.residual_mean_factor) * _mean_magnitude(base)
        for i in range(len(residual)):
            value = simd.read(base, input_of_row(matrix, inputs + i, inputs))
            residual[i] = zero if abs(value) < threshold else value


@helper
def list_kept(kept: np.ndarray, masked: np.ndarray) -> int:
    """Fill `kept` with the rows that any token needs, in rising order, and return their number.

    `kept` must have room for eight extra entries, since entries are written eight at a time.
    """
    (tokens, rows), count = masked.shape, 0
    tail = rows - rows % 8
    for first in range(0, tail, 8):
        flags = 0
        for token in range(tokens):
            flags |= simd.nonzero_flags(masked, token * rows + first)
        count += simd.list_flags(kept, count, first, flags)
    for row in range(tail, rows):
        # To avoid a branch, every row is written, but only a kept one adds 1 to the count.
        kept[count], is_kept = row, False
        for token in range(tokens):
            is_kept |= masked[token, row] != 0
        count += is_kept
    return count


@helper
def schedule(kept: np.ndarray, masked: np.ndarray, row_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Arrange kept rows into row blocks.

    The rows of one block lie far apart, so that the hardware prefetcher sees `UNROLLED_ROWS`
    streams that each run forward. Unused entries repeat the first row, with an input of zero.

    Args:
        kept: The indices of the rows.
        masked: The result of `mask_inputs`, [tokens, rows].
        row_size: The number of array elements in one row.

    Returns:
        `starts` [blocks + 1, UNROLLED_ROWS], which has each row's offset in the matrix, and
        `inputs` [blocks, tokens, UNROLLED_ROWS], which has the value that multiplies the row.
        The extra block of `starts` is only ever prefetched.
    """
    (tokens, rows), blocks = masked.shape, -(-len(kept) // UNROLLED_ROWS)
    starts = np.full((blocks + 1, UNROLLED_ROWS), kept[0] * row_size if blocks else 0, np.int64)
    inputs = np.zeros((blocks, tokens, UNROLLED_ROWS), np.float32)
    for stream in range(UNROLLED_ROWS):
        stream_rows = kept[stream * blocks : (stream + 1) * blocks]
        for block in range(len(stream_rows)):
            starts[block, stream] = stream_rows[block] * row_size
        for token in range(tokens):
            for block in range(len(stream_rows)):
                inputs[block, token, stream] = simd.read(masked, token * rows + stream_rows[block])
    return starts, inputs


@helper(inline="always")
def _prefetch(weights: np.ndarray, starts: np.ndarray, block: int, column: int) -> None:
    """Start fetching each row of a row block at one column."""
    for stream in range(UNROLLED_ROWS):
        simd.prefetch(weights, starts[np.uint64(block), stream] + column)


@helper
def add_float_rows(
    sums: np.ndarray, weights: np.ndarray, starts: np.ndarray, inputs: np.ndarray
) -> None:
    """Add the scheduled rows of `weights` [inputs, outputs] to `sums` [tokens, outputs or more]."""
    (tokens, stride), outputs = sums.shape, weights.shape[1]
    ahead = min(_FLOAT_PREFETCH_BYTES // weights.itemsize, outputs)
    tail = outputs - outputs % LANES
    for block in range(len(inputs)):
        rows = to_fixed_tuple(starts[block], UNROLLED_ROWS)
        for column in range(0, tail, LANES):
            # Past the end of these rows, prefetching wraps around to the next row block.
            wraps = int(column + ahead >= outputs)
            _prefetch(weights, starts, block + wraps, column + ahead - wraps * outputs)
            for token in range(tokens):
                total = simd.load(sums, token * stride + column)
                for row in range(UNROLLED_ROWS):
                    value = simd.read(inputs, (block * tokens + token) * UNROLLED_ROWS + row)
                    total = simd.multiply_add(simd.load(weights, rows[row] + column), value, total)
                simd.store(sums, token * stride + column, total)
        for column in range(tail, outputs):
            for token in range(tokens):
                for row in range(UNROLLED_ROWS):
                    weight = simd.read(weights, rows[row] + column)
                    sums[token, column] += weight * inputs[block, token, row]


@helper
def add_packed_rows(
    sums: np.ndarray, matrix: np.record, starts: np.ndarray, inputs: np.ndarray
) -> None:
    """Add the scheduled rows of a quantized matrix to `sums` [tokens, tiles * TILE].

    `sums` must be zero at the start. The output scales are not applied.
    """
    packed, bits, has_zero_points = packed_rows(matrix), matrix.bits, zero_points_flag(matrix)
    tokens, outputs = sums.shape
    tiles, last_block = outputs // TILE, len(inputs) - 1
    tile_size = packed.shape[1] // tiles
    # Tiles are processed in pairs, so an odd last tile needs room for a partner.
    factor_sums = np.zeros((tokens, tiles + 1, GROUPS), np.float32)
    # These three count tiles, and are even for the same reason.
    ahead = _PACKED_PREFETCH_BYTES // (2 * tile_size) * 2
    segment, tail = _SEGMENT_BYTES // (2 * tile_size) * 2, max(tiles - ahead, 0) // 2 * 2
    # Nothing earlier has prefetched the first rows.
    for byte in range(0, ahead * tile_size if len(inputs) else 0, 64):
        _prefetch(packed, starts, min(byte // packed.shape[1], last_block), byte % packed.shape[1])
    for block in range(len(inputs)):
        first = 0
        while first < tiles:
            byte = first * tile_size
            if first < tail:
                # These tiles prefetch further on in their own rows.
                count = min(segment, tail - first)
                next_byte, next_block = byte + ahead * tile_size, block
            else:
                # The last tiles prefetch the start of the block ceil(ahead / tiles) further on.
                count = tiles - first
                next_byte, next_block = 0, min(block - (-ahead // tiles), last_block)
            for token in range(tokens):
                arguments = (
                    (sums, token * outputs + first * TILE),
                    (factor_sums, (token * (tiles + 1) + first) * GROUPS),
                    (packed, byte),
                    (starts, block * UNROLLED_ROWS),
                    (inputs, (block * tokens + token) * UNROLLED_ROWS),
                    count,
                    (packed, next_byte),
                    (starts, next_block * UNROLLED_ROWS),
                    has_zero_points,
                )
                if bits == 4:
                    gemv_instructions.add_int4(arguments)
                else:
                    gemv_instructions.add_int8(arguments)
            first += count
    for token in range(tokens):
        for tile in range(tiles):
            pointers = (
                (sums, token * outputs + tile * TILE),
                (factor_sums, (token * (tiles + 1) + tile) * GROUPS),
            )
            if bits == 4:
                gemv_instructions.finish_int4(pointers)
            else:
                gemv_instructions.finish_int8(pointers)


@helper
def _sum_parts(
    begin: int,
    end: int,
    partial_sums: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense_bits: int,
) -> None:
    """Compute partial sums. Each task adds up one part of the kept rows of one matrix.

    `partial_sums[part]` holds a flattened [tokens, padded outputs] array for each matrix in turn.
    The result does not depend on which thread runs which task.
    """
    parts, (tokens, inputs) = len(partial_sums), x.shape
    # An input has at most two rows.
    scratch = np.empty(tokens * 2 * inputs, np.float32)
    kept = np.empty(2 * inputs + 8, np.int32)
    for task in range(begin, end):
        index, part = divmod(task, parts)
        matrix, offset = matrices[index], tokens * padded_outputs(matrices[:index])
        padded = padded_outputs(matrices[index : index + 1])
        sums = partial_sums[part, offset : offset + tokens * padded].reshape(tokens, padded)
        sums.fill(0)
        masked = scratch[: tokens * matrix.row_count].reshape(tokens, matrix.row_count)
        mask_inputs(masked, x, matrix, dense_bits)
        count = list_kept(kept, masked)
        if matrix.counters and not part:
            # Sparsity counts only base rows, which come first in the list.
            counters, base_count = carray(simd.pointer(matrix.counters, _COUNTERS), 2), count
            while base_count and kept[base_count - 1] >= inputs:
                base_count -= 1
            counters[0] += (inputs - base_count) * matrix.outputs
            counters[1] += inputs * matrix.outputs
        part_rows = kept[count * part // parts : count * (part + 1) // parts]
        row_size = row_bytes(padded, matrix.bits) if matrix.bits else matrix.outputs
        starts, values = schedule(part_rows, masked, row_size)
        if matrix.bits:
            add_packed_rows(sums, matrix, starts, values)
        else:
            rows = carray(simd.pointer(matrix.rows, like), (inputs, row_size))
            add_float_rows(sums, rows, starts, values)


@helper(inline="always")
def _add(total: np.ndarray, source: np.ndarray, start: int) -> None:
    """Add the elements of `source` from the flat index `start` on to `total`."""
    for column in range(len(total)):
        total[column] += simd.read(source, start + column)


@helper
def _reduce_parts(
    begin: int,
    end: int,
    chunks: int,
    out: np.ndarray,
    partial_sums: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense_bits: int,
) -> None:
    """Add up the partial sums, and apply the output scales and the biases.

    Each matrix's outputs are cut into `chunks` chunks, and each task is one chunk of every matrix.
    """
    out_offset = sums_offset = 0
    for index in range(len(matrices)):
        matrix = matrices[index]
        first, last = matrix.outputs * begin // chunks, matrix.outputs * end // chunks
        for token in range(len(out)):
            total = out[token, out_offset + first : out_offset + last]
            total.fill(0)
            for part in range(len(partial_sums)):
                _add(total, partial_sums, part * partial_sums.shape[1] + sums_offset + first)
            if matrix.scales:
                scales = carray(simd.pointer(matrix.scales, BF16), last)
                for column in range(len(total)):
                    total[column] *= simd.read(scales, first + column)
            if matrix.bias:
                _add(total, carray(simd.pointer(matrix.bias, like), last), first)
            # The learned bias makes up for the mask, so a dense token does not get it.
            if matrix.learned_bias and (dense_bits >> token) & 1 == 0:
                _add(total, carray(simd.pointer(matrix.learned_bias, out), last), first)
            sums_offset += padded_outputs(matrices[index : index + 1])
        out_offset += matrix.outputs


@helper
def sparse_gemv(
    out: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense_bits: int,
    pool: np.ndarray,
) -> None:
    """Multiply a few tokens by several matrices, each under its own mask.

    Args:
        out: Receives the results side by side, as fp32 [tokens, all the matrices' outputs].
        x: The inputs, fp32 [tokens, inputs], with at most `MAX_TOKENS` tokens.
        matrices: `MATRIX` records, all with the same number of inputs.
        like: The dtype carrier of float weights and of biases.
        dense_bits: Has bit t set if token t is not masked.
        pool: The thread pool.
    """
    # The parts are sized for the inputs that are not zero, which after a ReLU may be few. The added
    # eighth keeps stray zeros from changing their number.
    threads, nonzero = pool[THREADS], 0
    for i in range(x.size):
        nonzero += simd.read(x, i) != 0
    inputs = min(x.shape[1], nonzero + nonzero // 8)
    parts_per_thread = max(1, min(CHUNKS_PER_THREAD, inputs // (threads * _INPUTS_PER_PART)))
    parts = max(1, min(threads * parts_per_thread, inputs // _MIN_PART_INPUTS))
    size = len(x) * padded_outputs(matrices)
    sums = aligned_floats(parts * size).reshape(parts, size)
    run_on_pool(pool, _sum_parts, len(matrices) * parts, (sums, x, matrices, like, dense_bits))
    chunks = 1 + sums.size // _SUMS_PER_CHUNK
    run_on_pool(pool, _reduce_parts, chunks, (chunks, out, sums, matrices, like, dense_bits))


@helper
def copy_cast(target: np.ndarray, source: np.ndarray) -> None:
    """Copy an array between any two dtypes of `simd.FORMATS`, rounding to the nearest."""
    for i in range(target.size):
        simd.write(target, i, simd.read(source, i))


@helper
def _multiply_each_token(
    begin: int, end: int, out: np.ndarray, x: np.ndarray, matrices: np.ndarray, like: np.ndarray
) -> None:
    """Run `sparse_gemv` on some masked tokens, one at a time and on this thread alone."""
    for token in range(begin, end):
        one_token = slice(token, token + 1)
        sparse_gemv(out[one_token], x[one_token], matrices, like, np.int64(0), new_pool(1))


@helper
def _gemv_region(_: int, __: int, arguments: tuple[Any, ...], pool: np.ndarray) -> None:
    """Run `sparse_gemv` as the body of a parallel region."""
    out, x, matrices, like, _ = arguments
    if len(x) <= MAX_TOKENS:
        sparse_gemv(*arguments, pool)
    else:
        run_on_pool(pool, _multiply_each_token, len(x), (out, x, matrices, like))


@kernel
def linear_kernel(
    like: np.ndarray,
    out_address: int,
    x_address: int,
    tokens: int,
    inputs: int,
    dense_bits: int,
    threads: int,
    record_address: int,
) -> None:
    """Do the work of `linear`: upcast x, run `sparse_gemv`, and downcast the result.

    Python passes an address to a kernel far faster than it passes an array of records.
    """
    matrices = carray(simd.pointer(record_address, RECORDS), 1)
    x = np.empty((tokens, inputs), np.float32)
    out = np.empty((tokens, matrices[0].outputs), np.float32)
    copy_cast(x, carray(simd.pointer(x_address, like), x.shape))
    pool = new_pool(min(threads, 1 + inputs // _MIN_PART_INPUTS))
    parallel_region(pool, _gemv_region, 1, ((out, x, matrices, like, dense_bits), pool))
    copy_cast(carray(simd.pointer(out_address, like), out.shape), out)


def linear(out: Array, x: Array, matrix: Matrix, like: np.ndarray, dense_bits: int = 0) -> None:
    """Compute one masked linear layer, accumulating in fp32.

    Up to `MAX_TOKENS` tokens are multiplied together. More are multiplied one by one, and are all
    masked. That is faster than the GEMM only if each token keeps few rows.

    No argument is checked, and every array must be contiguous.

    Args:
        out: Receives the result, [..., outputs].
        x: The inputs, [..., inputs].
        matrix: The layer's weights, biases and thresholds.
        like: The dtype carrier of `out`, `x`, the bias and any float weights.
        dense_bits: Has bit t set if token t is not masked.
    """
    sizes = math.prod(x.shape[:-1]), matrix.inputs
    addresses, record = (address_of(out), address_of(x)), matrix_record(matrix)
    linear_kernel(like, *addresses, *sizes, dense_bits, thread_count(), address_of(record))
