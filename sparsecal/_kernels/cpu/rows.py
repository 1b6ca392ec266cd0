"""The heart of the product: list the rows that the mask keeps, and add them up.

A large input's second row is one more row in that list.

Rows are added in passes of `PASS_ROWS`, so that the sums are loaded and stored once for all of
them. A schedule says which: `starts` [passes + 1, PASS_ROWS] has each row's offset in the matrix,
and `inputs` [passes, tokens, PASS_ROWS] the masked input that multiplies it.
"""

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from sparsecal._kernels.cpu import passes, simd
from sparsecal._kernels.cpu.jit import helper
from sparsecal._kernels.cpu.passes import PASS_ROWS
from sparsecal._kernels.cpu.simd import LANES
from sparsecal._kernels.cpu.tiles import GROUPS, TILE

_AHEAD_BYTES = 512  # how far prefetching runs in front, in each row of floats
_PIECE_BYTES = 2400  # of each packed row at a time, so that a pass and the next fit the L1 cache


@helper(fastmath={"reassoc"})  # so that the sum is vectorised
def _mean_magnitude(values: np.ndarray) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        total += abs(values[at])
    return total / np.float32(len(values))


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
        cut = zero if is_dense else np.float32(matrix.second_threshold)
        if matrix.second_of_mean and not is_dense:
            cut = np.float32(matrix.second_of_mean) * _mean_magnitude(firsts)
        for at in range(len(seconds)):
            seconds[at] = zero if abs(firsts[at]) < cut else firsts[at]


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

    The rows of a pass lie far apart, so that the hardware sees `PASS_ROWS` streams that run
    forward. Spare places repeat the first row, with an input of zero.
    """
    (tokens, rows), count = masked.shape, -(-len(kept) // PASS_ROWS)
    starts = np.full((count + 1, PASS_ROWS), kept[0] * row_size if count else 0, np.int64)
    inputs = np.zeros((count, tokens, PASS_ROWS), np.float32)
    for stream in range(PASS_ROWS):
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
    for stream in range(PASS_ROWS):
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
        rows = to_fixed_tuple(starts[step], PASS_ROWS)
        for column in range(0, whole, LANES):
            is_past = column + ahead >= width  # past the rows' end lies the next pass
            _prefetch(matrix, starts, step + is_past, column + ahead - is_past * width)
            for token in range(tokens):
                total = simd.load(sums, token * stride + column)
                for row in range(PASS_ROWS):
                    value = simd.read(inputs, (step * tokens + token) * PASS_ROWS + row)
                    total = simd.multiply_add(simd.load(matrix, rows[row] + column), value, total)
                simd.store(sums, token * stride + column, total)
        for column in range(whole, width):
            for token in range(tokens):
                for row in range(PASS_ROWS):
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
    # Long rows are added in pieces, and each fetches the next. Short ones fetch a later pass.
    pieces, passes_ahead = -(-tiles * size // _PIECE_BYTES), max(1, _PIECE_BYTES // (tiles * size))
    piece = -(-tiles // (2 * pieces)) * 2
    for step in range(len(inputs)):
        for first in range(0, tiles, piece):
            count, at = min(piece, tiles - first), first * size
            wanted_at, wanted_step = at + count * size, step
            if first + count == tiles:
                wanted_at, wanted_step = 0, min(step + passes_ahead, last)
            for token in range(tokens):
                arguments = (
                    (sums, token * width + first * TILE),
                    (offsets, (token * (tiles + 1) + first) * GROUPS),
                    (packed, at),
                    (starts, step * PASS_ROWS),
                    (inputs, (step * tokens + token) * PASS_ROWS),
                    count,
                    (packed, wanted_at),
                    (starts, wanted_step * PASS_ROWS),
                )
                if bits == 4:
                    passes.add_int4(arguments)
                else:
                    passes.add_int8(arguments)
    for token in range(tokens):
        for tile in range(tiles):
            own = (
                (sums, token * width + tile * TILE),
                (offsets, (token * (tiles + 1) + tile) * GROUPS),
            )
            if bits == 4:
                passes.finish_int4(own)
            else:
                passes.finish_int8(own)
