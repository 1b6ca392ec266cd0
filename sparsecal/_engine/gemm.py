"""The product of a matrix and many tokens, which reads each weight once for all of them.

It masks nothing, and skips nothing. gemm_instructions.py says how it rounds.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine import gemm_instructions
from sparsecal._engine.decoder import Array, Matrix, address_of
from sparsecal._engine.gemm_instructions import DEPTH, LARGEST, PAIRS, TOKENS, WIDE
from sparsecal._engine.gemv import as_records, fields_of, input_of_row, packed_rows, whole_tiles
from sparsecal._engine.tiles import BF16, TILE, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import CHUNKS_PER_THREAD, SIZE, new_pool, parallel_region, run_on_pool
from sparsecal._jit.threads import thread_count

FEWEST_TOKENS = 4  # from this many unmasked tokens on, this product is the faster one
# A thread keeps the sums of this many tokens and tiles, while it goes through all the inputs.
_SPAN, _SLAB = 84 * TOKENS, 4
_STRIDE = _SLAB * TILE + 16  # of those sums: at a power of two, rows would share cache lines


def takes(like: np.ndarray) -> bool:
    """Whether it serves a model of this dtype. An fp32 one would lose digits that it keeps."""
    return like.itemsize == 2 and simd.REGISTER_LANES in gemm_instructions.COLUMNS


def prefill_linear(out: Array, x: Array, matrix: Matrix, like: np.ndarray) -> None:
    """As `linear`, for any number of tokens, but with no mask. Floats may lie in either layout.

    Each input also reads any second row. If x has an input for every row, those are rows like any.
    """
    sizes = math.prod(x.shape[:-1]), x.shape[-1]
    _product_at(like, address_of(out), address_of(x), *sizes, thread_count(), *fields_of(matrix))


@helper(error_model="numpy", fastmath={"reassoc", "contract"})
def _round_inputs(out: np.ndarray, x: np.ndarray, start: int, count: int) -> np.float32:
    """Round `count` inputs from `start` into `out`, and return the float that 1 stands for."""
    peak_bits = np.int32(0x0D800000)  # 2**-100, so that nothing is divided by zero
    for at in range(count):  # magnitudes compare like their bits, and NaN is then the largest
        bits = np.float32(simd.read(x, start + at)).view(np.int32)
        peak_bits = max(peak_bits, np.int32(bits & 0x7FFFFFFF))
    peak = np.int32(peak_bits).view(np.float32)
    if not peak < np.inf:
        return np.float32(np.nan)
    squares, inverse = np.float32(0), np.float32(1) / peak
    for at in range(count):
        share = simd.read(x, start + at) * inverse
        squares += share * share
    # Each input must fit 16 bits, and their length twice that.
    unit = np.float32(LARGEST) / max(np.float32(1), np.sqrt(squares) / np.float32(2)) * inverse
    for at in range(count):
        out[at] = np.int32(np.rint(simd.read(x, start + at) * unit))
    return np.float32(1) / unit


@helper
def _round_tokens(
    begin: int, end: int, rounded: np.ndarray, worths: np.ndarray, x: np.ndarray
) -> None:
    tokens, inputs = x.shape
    for token in range(begin, end):
        for block in range(len(rounded)):
            own, first = rounded[block, token], block * DEPTH
            count = min(DEPTH, inputs - first) if token < tokens else 0
            own[count:] = 0
            worths[block, token] = _round_inputs(own, x, token * inputs + first, count)


@helper
def _add_panel(
    sums: np.ndarray,
    at: int,
    panel: np.ndarray,
    worths: np.ndarray,
    x: np.ndarray,
    x_worths: np.ndarray,
    shape: tuple[int, int],
    rows: np.ndarray,
    wanted: tuple[int, int, np.ndarray],
) -> None:
    """Add x [tokens, PAIRS] times a panel [inputs, outputs] to the columns of `sums` from `at`.

    Meanwhile the next panel is fetched, a few rows at a time. `wanted` has its first byte, its last
    byte in that row, and for each of its inputs the distance to the second row.
    """
    (count, outputs), (first_byte, last_byte, seconds) = shape, wanted
    pace, fetched, token = -(-len(seconds) // (-(-len(x) // TOKENS) * -(-outputs // WIDE))), 0, 0
    while token < len(x):
        is_whole = token + TOKENS <= len(x)
        for column in range(0, outputs, WIDE):
            for row in range(fetched, min(fetched + pace, len(seconds))):
                for byte in range(first_byte, last_byte + 64, 64):
                    place = row * rows.shape[1] + min(byte, last_byte)
                    simd.prefetch(rows, place)
                    simd.prefetch(rows, place + seconds[row])
            fetched += pace
            weights = (panel, column * PAIRS), (worths, column)
            inputs = (x, token * PAIRS), (x_worths, token), -(-count // 2)
            block = (sums, token * _STRIDE + at + column), _STRIDE, *weights, *inputs
            if is_whole:
                gemm_instructions.add_six(block)
            else:
                gemm_instructions.add_two(block)
        token += TOKENS if is_whole else 2


@helper
def _sum_slab(
    sums: np.ndarray,
    x: np.ndarray,
    x_worths: np.ndarray,
    span: tuple[int, int],
    matrix: np.record,
    inputs: int,
    like: np.ndarray,
    slab: tuple[int, int],
) -> None:
    """Fill `sums` for a span of the tokens, and a slab of the tiles."""
    (first_token, last_token), (first_tile, last_tile) = span, slab
    rows, seconds = packed_rows(matrix), np.zeros(inputs if matrix.bits else 0, np.int64)
    stride, size = rows.shape[1], row_bytes(TILE, matrix.bits)
    for row in range(inputs, len(rows)):
        own = input_of_row(matrix, row, inputs)
        seconds[own] = (row - own) * stride
    floats = carray(simd.pointer(matrix.rows, like), 0)
    strides = (1, inputs) if matrix.is_by_output else (matrix.outputs, 1)
    memory, worths = np.empty(TILE * PAIRS + 16, np.int32), np.empty(TILE, np.float32)
    panel = memory[-np.int64(memory.ctypes.data) // 4 % 16 :]  # starts a cache line
    sums[: last_token - first_token].fill(0)
    for block in range(len(x)):
        first = block * DEPTH
        own_x, own_worths = x[block, first_token:last_token], x_worths[block, first_token:]
        for tile in range(first_tile, last_tile):
            shape = min(DEPTH, inputs - first), min(TILE, matrix.outputs - tile * TILE)
            at = first * stride + tile * size
            unpacking = (panel, 0), (worths, 0), (rows, at), stride, shape[0], (seconds, first)
            if matrix.bits == 8:
                gemm_instructions.unpack_int8(unpacking)
            elif matrix.bits:
                gemm_instructions.unpack_int4(unpacking)
            else:
                start = first * strides[0] + tile * TILE * strides[1]
                gemm_instructions.round_floats(panel, worths, floats, start, shape, strides)
            if tile + 1 < last_tile:
                then = at + size
            elif block + 1 < len(x):
                then = (first + DEPTH) * stride + first_tile * size
            else:
                then = last_tile * size
            wanted = then, then + size - 1, seconds[then // stride :][:DEPTH]
            column = (tile - first_tile) * TILE
            _add_panel(sums, column, panel, worths, own_x, own_worths, shape, rows, wanted)


@helper
def _finish(
    out: np.ndarray, sums: np.ndarray, matrix: np.record, first: int, like: np.ndarray
) -> None:
    """Write one token's outputs from `first` on."""
    scales = carray(simd.pointer(matrix.scales, BF16), 0)
    bias = carray(simd.pointer(matrix.bias, like), 0)
    for at in range(len(out) if matrix.scales else 0):
        sums[at] *= simd.read(scales, first + at)
    for at in range(len(out) if matrix.bias else 0):
        sums[at] += simd.read(bias, first + at)
    for at in range(len(out)):
        simd.write(out, at, sums[at])


@helper
def _multiply_tiles(
    begin: int,
    end: int,
    shares: int,
    out: np.ndarray,
    out_at: int,
    x: np.ndarray,
    x_worths: np.ndarray,
    matrices: np.ndarray,
    inputs: int,
    like: np.ndarray,
) -> None:
    """Some shares of the tasks. Each task is one tile of a matrix, for one span of the tokens."""
    padded, tiles = x.shape[1], whole_tiles(matrices) // TILE
    tasks, sums = -(-padded // _SPAN) * tiles, np.empty((min(padded, _SPAN), _STRIDE), np.float32)
    task, last_task = tasks * begin // shares, tasks * end // shares
    while task < last_task:
        number, tile, index, start = task // tiles, task % tiles, np.int64(0), out_at
        while tile * TILE >= matrices[index].outputs:
            tile -= whole_tiles(matrices[index : index + 1]) // TILE
            start, index = start + matrices[index].outputs, index + 1
        own_tiles = whole_tiles(matrices[index : index + 1]) // TILE
        matrix, slab = matrices[index], (tile, min(tile + min(_SLAB, last_task - task), own_tiles))
        span = number * _SPAN, min(padded, (number + 1) * _SPAN)
        _sum_slab(sums, x, x_worths, span, matrix, inputs, like, slab)
        first, last = slab[0] * TILE, min(matrix.outputs, slab[1] * TILE)
        for token in range(span[0], min(len(out), span[1])):
            own = out[token, start + first : start + last]
            _finish(own, sums[token - span[0]], matrix, first, like)
        task += slab[1] - slab[0]


@helper
def prefill_gemm(
    out: np.ndarray,
    out_at: int,
    x: np.ndarray,
    matrices: np.ndarray,
    like: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Put `x @ weights + bias` of each `MATRIX` side by side, from column `out_at` of `out`."""
    tokens, inputs = x.shape
    shape = -(-inputs // DEPTH), tokens + tokens % 2
    rounded, worths = np.empty((*shape, DEPTH), np.int16), np.empty(shape, np.float32)
    run_on_pool(pool, _round_tokens, shape[1], (rounded, worths, x))
    slabs = -(-shape[1] // _SPAN) * whole_tiles(matrices) // (TILE * _SLAB)
    shares = pool[SIZE] * max(1, min(CHUNKS_PER_THREAD, slabs // pool[SIZE]))
    work = shares, out, out_at, rounded.view(np.int32), worths, matrices, inputs, like
    run_on_pool(pool, _multiply_tiles, shares, work)


@helper
def _multiply_once(_: int, __: int, arguments: tuple[Any, ...], pool: np.ndarray) -> None:
    out, x, matrices, like = arguments
    prefill_gemm(out, np.int64(0), x, matrices, like, pool)


@kernel
def _product_at(
    like: np.ndarray,
    out_at: int,
    x_at: int,
    tokens: int,
    inputs: int,
    threads: int,
    *fields: Any,
) -> None:
    matrices = as_records(fields)
    x, pool = carray(simd.pointer(x_at, like), (tokens, inputs)), new_pool(threads)
    out = carray(simd.pointer(out_at, like), (tokens, matrices[0].outputs))
    parallel_region(pool, _multiply_once, 1, ((out, x, matrices, like), pool))
