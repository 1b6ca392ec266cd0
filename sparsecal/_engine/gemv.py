"""The CPU product that never reads the weights of masked inputs.

Decoding is bound by memory, so time follows the bytes read. With the weight stored input-major,
each input owns one contiguous row, and the product is the sum of the kept rows, each times its
input. Threads share out the kept rows, and their sums are added at the end.

Kernels take addresses, since making a numpy array of a tensor costs as much as a small
product. An empty array called `like` tells them the dtype at those addresses.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray
from numba.np.unsafe.ndarray import to_fixed_tuple

from sparsecal._engine import gemv_instructions
from sparsecal._engine.decoder import Array, Matrix, address_of
from sparsecal._engine.gemv_instructions import UNROLLED_ROWS
from sparsecal._engine.tiles import BF16, BYTES, GROUPS, NUMBERS, TILE, bits_of, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import CHUNKS_PER_THREAD, SIZE, new_pool, parallel_region, run_on_pool
from sparsecal._jit.simd import LANES
from sparsecal._jit.threads import thread_count

# The heart of the product: list the rows that the mask keeps, and add them up.
# A large input's second row is one more row in that list.
# Rows are added in passes of `UNROLLED_ROWS`, so that the sums are loaded and stored once for all of
# them. A schedule says which: `starts` [passes + 1, PASS_ROWS] has each row's offset in the matrix,
# and `inputs` [passes, tokens, PASS_ROWS] the masked input that multiplies it.

_AHEAD_BYTES = 512  # how far prefetching runs in front, in each row of floats
_AHEAD_PACKED = 300  # and in each packed row. A whole pass ahead is a tenth slower
_PIECE_BYTES = 2400  # of each packed row at a time, so that all tokens find it in the L1 cache


@helper(fastmath={"reassoc"})  # so that the sum is vectorised
def _mean_magnitude(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        total += abs(values[at])
    return total / np.float32(len(values))


@helper(inline="always")
def input_of_row(matrix: np.record, second_row: int, inputs: int) -> int:
    """The input that a second row belongs to. A damaged list cannot lead out of range."""
    if not matrix.second_inputs:
        return second_row - inputs
    listed = carray(simd.pointer(matrix.second_inputs, NUMBERS), 0)
    return min(int(listed[np.uint64(second_row - inputs)]), inputs - 1)


@helper(inline="always")
def packed_rows(matrix: np.record) -> np.ndarray:
    shape = matrix.row_count, row_bytes(matrix.outputs, matrix.bits)
    return carray(simd.pointer(matrix.rows, BYTES), shape)


@helper
def mask_inputs(masked: np.ndarray, x: np.ndarray, matrix: np.record, dense: int) -> None:
    """Fill `masked` [tokens, rows] with what multiplies each row: its input, or else zero.

    Bit t of `dense` is set if token t is not masked.
    """
    inputs, limit, zero = x.shape[1], np.float32(matrix.bound), np.float32(0)
    for token in range(len(x)):
        source, firsts, seconds = x[token], masked[token, :inputs], masked[token, inputs:]
        is_dense = dense >> token & 1
        cut = zero if is_dense else np.float32(matrix.threshold)
        for at in range(inputs):
            value = source[at]
            clipped = np.copysign(limit, value) if abs(value) > limit else value
            firsts[at] = zero if abs(value) < cut else clipped
        cut = zero if is_dense else np.float32(matrix.residual_threshold)
        if matrix.residual_mean_factor and not is_dense:
            cut = np.float32(matrix.residual_mean_factor) * _mean_magnitude(firsts)
        for at in range(len(seconds)):
            value = simd.read(firsts, input_of_row(matrix, inputs + at, inputs))
            seconds[at] = zero if abs(value) < cut else value


@helper
def list_kept(kept: np.ndarray, masked: np.ndarray) -> int:
    """Fill `kept` with the rows that any token needs, and return how many there are.

    It needs room for eight more, since it writes eight at a time.
    """
    (tokens, rows), count = masked.shape, 0
    whole = rows - rows % 8
    for first in range(0, whole, 8):
        flags = 0
        for token in range(tokens):
            flags |= simd.nonzero_flags(masked, token * rows + first)
        count += simd.list_flags(kept, count, first, flags)
    for row in range(whole, rows):
        kept[count], is_kept = row, False
        for token in range(tokens):
            is_kept |= masked[token, row] != 0
        count += is_kept
    return count


@helper
def schedule(kept: np.ndarray, masked: np.ndarray, row_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Deal the kept rows into passes.

    The rows of a pass lie far apart, so that the hardware sees `UNROLLED_ROWS` streams that run
    forward. Spare places repeat the first row, with an input of zero.
    """
    (tokens, rows), count = masked.shape, -(-len(kept) // UNROLLED_ROWS)
    starts = np.full((count + 1, UNROLLED_ROWS), kept[0] * row_size if count else 0, np.int64)
    inputs = np.zeros((count, tokens, UNROLLED_ROWS), np.float32)
    for stream in range(UNROLLED_ROWS):
        own = kept[stream * count : (stream + 1) * count]
        for step in range(len(own)):
            starts[step, stream] = own[step] * row_size
        for token in range(tokens):
            for step in range(len(own)):
                inputs[step, token, stream] = simd.read(masked, token * rows + own[step])
    return starts, inputs


@helper(inline="always")
def _prefetch(matrix: np.ndarray, starts: np.ndarray, step: int, at: int) -> None:
    """Start fetching element `at` of each row of a pass."""
    for stream in range(UNROLLED_ROWS):
        simd.prefetch(matrix, starts[np.uint64(step), stream] + at)


@helper
def add_float_rows(
    sums: np.ndarray, matrix: np.ndarray, starts: np.ndarray, inputs: np.ndarray
) -> None:
    """Add the scheduled rows of `matrix` [inputs, outputs] to `sums` [tokens, outputs or more]."""
    (tokens, stride), width = sums.shape, matrix.shape[1]
    ahead = min(_AHEAD_BYTES // matrix.itemsize, width)
    whole = width - width % LANES
    for step in range(len(inputs)):
        rows = to_fixed_tuple(starts[step], UNROLLED_ROWS)
        for column in range(0, whole, LANES):
            is_past = column + ahead >= width  # past the rows' end lies the next pass
            _prefetch(matrix, starts, step + is_past, column + ahead - is_past * width)
            for token in range(tokens):
                total = simd.load(sums, token * stride + column)
                for row in range(UNROLLED_ROWS):
                    value = simd.read(inputs, (step * tokens + token) * UNROLLED_ROWS + row)
                    total = simd.multiply_add(simd.load(matrix, rows[row] + column), value, total)
                simd.store(sums, token * stride + column, total)
        for column in range(whole, width):
            for token in range(tokens):
                for row in range(UNROLLED_ROWS):
                    weight = simd.read(matrix, rows[row] + column)
                    sums[token, column] += weight * inputs[step, token, row]


@helper
def add_packed_rows(
    sums: np.ndarray, packed: np.ndarray, starts: np.ndarray, inputs: np.ndarray, bits: int
) -> None:
    """As `add_float_rows`, for the tiles of tiles.py. `sums` is zeros, for whole tiles."""
    tokens, width = sums.shape
    tiles, last = width // TILE, len(inputs) - 1
    size, offsets = packed.shape[1] // tiles, np.zeros((tokens, tiles + 1, GROUPS), np.float32)
    ahead = _AHEAD_PACKED // (2 * size) * 2  # tiles. Like a piece, it is even
    piece, own_tiles = _PIECE_BYTES // (2 * size) * 2, max(tiles - ahead, 0) // 2 * 2
    for step in range(len(inputs)):
        first = 0
        while first < tiles:
            at = first * size
            if first < own_tiles:  # these fetch further on in their own rows
                count, wanted_at, wanted_step = (
                    min(piece, own_tiles - first),
                    at + ahead * size,
                    step,
                )
            else:  # and the rest, the start of a later pass
                count, wanted_at, wanted_step = tiles - first, 0, min(step - -ahead // tiles, last)
            for token in range(tokens):
                arguments = (
                    (sums, token * width + first * TILE),
                    (offsets, (token * (tiles + 1) + first) * GROUPS),
                    (packed, at),
                    (starts, step * UNROLLED_ROWS),
                    (inputs, (step * tokens + token) * UNROLLED_ROWS),
                    count,
                    (packed, wanted_at),
                    (starts, wanted_step * UNROLLED_ROWS),
                )
                if bits == 4:
                    gemv_instructions.add_int4(arguments)
                else:
                    gemv_instructions.add_int8(arguments)
            first += count
    for token in range(tokens):
        for tile in range(tiles):
            own = (
                (sums, token * width + tile * TILE),
                (offsets, (token * (tiles + 1) + tile) * GROUPS),
            )
            if bits == 4:
                gemv_instructions.finish_int4(own)
            else:
                gemv_instructions.finish_int8(own)


MAX_TOKENS = 8
_COUNTS = np.empty(0, np.int64)
_PART_ROWS = 64  # a thread with fewer inputs spends more on its sums than it saves
_SPLIT_ROWS = 2048  # with twice this many, its work is cut in two, for a faster core to take over
_FINISH_SUMS = 16384  # fewer partial sums than this are added faster by one thread

# One linear layer, as compiled code reads a `Matrix`. An address of 0 stands for None.
# `tally` is that of two counters, for `Engine.counting_zeros`.
MATRIX = np.dtype(
    [(name, np.int64) for name in ("rows", "scales", "bias", "learned_bias", "second_inputs")]
    + [(name, np.int64) for name in ("row_count", "outputs", "bits", "is_by_output", "tally")]
    + [(name, np.float64) for name in ("threshold", "bound", "residual_threshold", "residual_mean_factor")]
)


def records_of(matrices: Sequence[Matrix]) -> np.ndarray:
    return np.array(list(map(fields_of, matrices)), MATRIX)


def fields_of(matrix: Matrix) -> tuple[int | float, ...]:
    _, rows, scales, bias, learned_bias, *limits, second_inputs = matrix
    outputs = matrix.outputs
    bits = 0 if scales is None else bits_of(rows, outputs)
    addresses = map(address_of, (rows, scales, bias, learned_bias, second_inputs))
    # Only the prompt's product reads floats as torch stores them, [outputs, inputs].
    is_by_output = not (isinstance(rows, np.ndarray) or rows.is_contiguous())
    return *addresses, rows.shape[0], outputs, bits, int(is_by_output), 0, *limits


@helper
def as_records(fields: tuple[Any, ...]) -> np.ndarray:
    """`records_of` one matrix. Python passes plain numbers to a kernel far faster than a record."""
    records = np.empty(1, MATRIX)
    own = records[0]
    own.rows, own.scales, own.bias, own.learned_bias, own.second_inputs = fields[:5]
    own.row_count, own.outputs, own.bits, own.is_by_output, own.tally = fields[5:10]
    own.threshold, own.bound, own.residual_threshold, own.residual_mean_factor = fields[10:]
    return records


def linear(out: Array, x: Array, matrix: Matrix, like: np.ndarray, dense: int = 0) -> None:
    """Multiply 1 to `MAX_TOKENS` tokens x [..., inputs] by one matrix, and sum in fp32.

    `out`, x, the bias and any rows of floats are of the dtype `like`. Bit t of `dense`
    is set if token t is not masked. Nothing is checked.
    """
    sizes = math.prod(x.shape[:-1]), matrix.inputs
    addresses = address_of(out), address_of(x)
    _product_at(like, *addresses, *sizes, dense, thread_count(), *fields_of(matrix))


@helper
def whole_tiles(matrices: np.ndarray) -> int:
    """Their outputs, each matrix's rounded up to whole tiles."""
    total = 0
    for index in range(len(matrices)):
        total += -(-matrices[index].outputs // TILE) * TILE
    return total


@helper
def _sum_parts(
    begin: int,
    end: int,
    sums: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
) -> None:
    """Fill `sums[part]` with [tokens, outputs] for each matrix, from a share of its kept rows.

    Each task is one part of one matrix. The result does not depend on which thread takes it.
    """
    parts, (tokens, inputs) = len(sums), x.shape
    room = np.empty(tokens * 2 * inputs, np.float32)  # an input has at most two rows
    kept = np.empty(2 * inputs + 8, np.int32)
    for task in range(begin, end):
        index, part = divmod(task, parts)
        matrix, before = matrices[index], tokens * whole_tiles(matrices[:index])
        width = whole_tiles(matrices[index : index + 1])
        own = sums[part, before : before + tokens * width].reshape(tokens, width)
        own.fill(0)
        masked = room[: tokens * matrix.row_count].reshape(tokens, matrix.row_count)
        mask_inputs(masked, x, matrix, dense)
        count = list_kept(kept, masked)
        if matrix.tally and not part:
            tally, firsts = carray(simd.pointer(matrix.tally, _COUNTS), 2), count
            while firsts and kept[firsts - 1] >= inputs:
                firsts -= 1
            tally[0] += (inputs - firsts) * matrix.outputs
            tally[1] += inputs * matrix.outputs
        share = kept[count * part // parts : count * (part + 1) // parts]
        row_size = row_bytes(width, matrix.bits) if matrix.bits else matrix.outputs
        starts, values = schedule(share, masked, row_size)
        if matrix.bits:
            add_packed_rows(own, packed_rows(matrix), starts, values, matrix.bits)
        else:
            rows = carray(simd.pointer(matrix.rows, like), (inputs, row_size))
            add_float_rows(own, rows, starts, values)


@helper(inline="always")
def _add(total: np.ndarray, source: np.ndarray, start: int) -> None:
    for column in range(len(total)):
        total[column] += simd.read(source, start + column)


@helper
def _finish(
    begin: int,
    end: int,
    shares: int,
    out: np.ndarray,
    sums: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
) -> None:
    """Add up the parts, then apply scales and biases, for some shares of each matrix's outputs."""
    out_at = sums_at = 0
    for index in range(len(matrices)):
        matrix = matrices[index]
        first, last = matrix.outputs * begin // shares, matrix.outputs * end // shares
        for token in range(len(out)):
            total = out[token, out_at + first : out_at + last]
            total.fill(0)
            for part in range(len(sums)):
                _add(total, sums, part * sums.shape[1] + sums_at + first)
            if matrix.scales:
                scales = carray(simd.pointer(matrix.scales, BF16), last)
                for column in range(len(total)):
                    total[column] *= simd.read(scales, first + column)
            if matrix.bias:
                _add(total, carray(simd.pointer(matrix.bias, like), last), first)
            if matrix.learned_bias and dense >> token & 1 == 0:
                _add(total, carray(simd.pointer(matrix.learned_bias, out), last), first)
            sums_at += whole_tiles(matrices[index : index + 1])
        out_at += matrix.outputs


@helper
def project(
    out: np.ndarray,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    dense: int,
    pool: np.ndarray,
) -> None:
    """Multiply x [tokens, inputs] by each `MATRIX`, under that matrix's own mask.

    x and `out` are fp32. The results lie side by side in `out` [tokens, all the outputs]. Bit t
    of `dense` is set if token t is in the dense prefix.
    """
    inputs, threads = x.shape[1], pool[SIZE]
    each = max(1, min(CHUNKS_PER_THREAD, inputs // (threads * _SPLIT_ROWS)))
    parts = max(1, min(threads * each, inputs // _PART_ROWS))
    sums = np.empty((parts, len(x) * whole_tiles(matrices)), np.float32)
    run_on_pool(pool, _sum_parts, len(matrices) * parts, (sums, x, matrices, like, dense))
    shares = 1 + sums.size // _FINISH_SUMS
    run_on_pool(pool, _finish, shares, (shares, out, sums, matrices, like, dense))


@helper
def convert(target: np.ndarray, source: np.ndarray) -> None:
    """Copy between fp32 and any dtype that `simd` knows, rounding to the nearest."""
    for at in range(target.size):
        simd.write(target, at, simd.read(source, at))


@helper
def _project_once(_: int, __: int, arguments: tuple[Any, ...], pool: np.ndarray) -> None:
    project(*arguments, pool)


@kernel
def _product_at(
    like: np.ndarray,
    out_at: int,
    x_at: int,
    tokens: int,
    inputs: int,
    dense: int,
    threads: int,
    *fields: Any,
) -> None:
    matrices = as_records(fields)
    x = np.empty((tokens, inputs), np.float32)
    out = np.empty((tokens, matrices[0].outputs), np.float32)
    convert(x, carray(simd.pointer(x_at, like), x.shape))
    pool = new_pool(min(threads, 1 + inputs // _PART_ROWS))
    parallel_region(pool, _project_once, 1, ((out, x, matrices, like, dense), pool))
    convert(carray(simd.pointer(out_at, like), out.shape), out)
