"""The product of packed weights and many tokens, which reads each row once for all of them.

It masks nothing, and skips nothing. panels.py says how it rounds.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from sparsecal._engine import panels
from sparsecal._engine.decoder import Array, Matrix, address_of
from sparsecal._engine.panels import DEPTH, LARGEST, PAIRS, TOKENS
from sparsecal._engine.product import as_records, fields_of
from sparsecal._engine.tiles import BF16, BYTES, GROUPS, TILE, row_bytes
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.team import deal, lead, new_team
from sparsecal._jit.threads import thread_count

_COLUMNS = panels.COLUMNS.get(simd.REGISTER_LANES, 0)
FEWEST_TOKENS = 4  # from this many unmasked tokens on, this product is the faster one
# A thread keeps the sums of this many tokens and tiles, while it goes through all the inputs.
_SPAN, _SLAB = 84 * TOKENS, 4
_STRIDE = _SLAB * TILE + 16  # of those sums: at a power of two, rows would share cache lines


def takes(like: np.ndarray) -> bool:
    """Whether it serves a model of this dtype. An fp32 one would lose digits that it keeps."""
    return like.itemsize == 2 and _COLUMNS > 0


def prompt_linear(out: Array, x: Array, matrix: Matrix, like: np.ndarray) -> None:
    """As `linear`, for packed rows and any number of tokens, but with no mask.

    With twice as many rows as x has inputs, each input reads both of its rows.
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
    count: int,
    rows: np.ndarray,
    wanted: tuple[int, int, int, int],
) -> None:
    """Add x [tokens, PAIRS] times a panel of `count` inputs to the columns of `sums` from `at`.

    Meanwhile the next panel is fetched, a few rows at a time. `wanted` has its first byte, its last
    byte in that row, the count of its inputs, and the distance to their second rows.
    """
    first_byte, last_byte, wanted_rows, second = wanted
    pace, fetched = -(-wanted_rows // (len(x) // TOKENS * (TILE // _COLUMNS))), 0
    for token in range(0, len(x), TOKENS):
        for column in range(0, TILE, _COLUMNS):
            for row in range(fetched, min(fetched + pace, wanted_rows)):
                for byte in range(first_byte, last_byte + 64, 64):
                    place = row * rows.shape[1] + min(byte, last_byte)
                    simd.prefetch(rows, place)
                    simd.prefetch(rows, place + second)
            fetched += pace
            own_sums, own_x = (sums, token * _STRIDE + at + column), (x, token * PAIRS)
            weights = (panel, column * PAIRS)
            panels.add_block(
                (own_sums, _STRIDE, weights, (worths, 0), own_x, (x_worths, token), -(-count // 2))
            )


@helper
def _sum_slab(
    sums: np.ndarray,
    x: np.ndarray,
    x_worths: np.ndarray,
    span: tuple[int, int],
    rows: np.ndarray,
    inputs: int,
    bits: int,
    slab: tuple[int, int],
) -> None:
    """Fill `sums` for a span of the tokens, and a slab of the tiles."""
    (first_token, last_token), (first_tile, last_tile) = span, slab
    stride, size = rows.shape[1], row_bytes(TILE, bits)
    second = (len(rows) - inputs) * stride
    memory, worths = np.empty(TILE * PAIRS + 16, np.int32), np.empty(GROUPS, np.float32)
    panel = memory[-np.int64(memory.ctypes.data) // 4 % 16 :]  # starts a cache line
    sums[: last_token - first_token].fill(0)
    for block in range(len(x)):
        count = min(DEPTH, inputs - block * DEPTH)
        own_x, own_worths = x[block, first_token:last_token], x_worths[block, first_token:]
        for tile in range(first_tile, last_tile):
            at = block * DEPTH * stride + tile * size
            unpacking = (panel, 0), (worths, 0), (rows, at), stride, count, second
            if bits == 8:
                panels.unpack_int8(unpacking)
            elif second:
                panels.unpack_both_rows(unpacking)
            else:
                panels.unpack_int4(unpacking)
            if tile + 1 < last_tile:
                then = at + size
            elif block + 1 < len(x):
                then = (block + 1) * DEPTH * stride + first_tile * size
            else:
                then = last_tile * size
            wanted = then, then + size - 1, DEPTH, second
            column = (tile - first_tile) * TILE
            _add_panel(sums, column, panel, worths, own_x, own_worths, count, rows, wanted)


@helper
def _multiply_tiles(
    begin: int,
    end: int,
    out: np.ndarray,
    x: np.ndarray,
    x_worths: np.ndarray,
    rows: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    inputs: int,
    bits: int,
) -> None:
    """Each task is one tile, for one span of the tokens."""
    (tokens, outputs), padded = out.shape, x.shape[1]
    tiles, sums = -(-outputs // TILE), np.empty((min(padded, _SPAN), _STRIDE), np.float32)
    while begin < end:
        number, first_tile = divmod(begin, tiles)
        slab = first_tile, first_tile + min(_SLAB, tiles - first_tile, end - begin)
        span = number * _SPAN, min(padded, (number + 1) * _SPAN)
        _sum_slab(sums, x, x_worths, span, rows, inputs, bits, slab)
        first, last = slab[0] * TILE, min(outputs, slab[1] * TILE)
        for token in range(span[0], min(tokens, span[1])):
            own = sums[token - span[0], : last - first]
            for at in range(len(own)):
                own[at] *= simd.read(scales, first + at)
            for at in range(len(own) if len(bias) else 0):
                own[at] += simd.read(bias, first + at)
            for at in range(len(own)):
                simd.write(out, token * outputs + first + at, own[at])
        begin += slab[1] - slab[0]


@helper
def multiply_prompt(
    out: np.ndarray, x: np.ndarray, matrix: np.record, like: np.ndarray, team: np.ndarray
) -> None:
    """`out = x @ weights + bias`, for x [tokens, inputs] and a packed `MATRIX`."""
    (tokens, inputs), outputs, bits = x.shape, matrix.outputs, matrix.bits
    shape = -(-inputs // DEPTH), -(-tokens // TOKENS) * TOKENS
    rounded, worths = np.empty((*shape, DEPTH), np.int16), np.empty(shape, np.float32)
    deal(team, _round_tokens, shape[1], (rounded, worths, x))
    rows = carray(simd.pointer(matrix.rows, BYTES), (matrix.row_count, row_bytes(outputs, bits)))
    scales = carray(simd.pointer(matrix.scales, BF16), outputs)
    bias = carray(simd.pointer(matrix.bias, like), outputs if matrix.bias else 0)
    tasks = -(-shape[1] // _SPAN) * -(-outputs // TILE)
    work = out, rounded.view(np.int32), worths, rows, scales, bias, inputs, bits
    deal(team, _multiply_tiles, tasks, work)


@helper
def _multiply_once(_: int, __: int, arguments: tuple[Any, ...], team: np.ndarray) -> None:
    out, x, matrices, like = arguments
    multiply_prompt(out, x, matrices[0], like, team)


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
    x, team = carray(simd.pointer(x_at, like), (tokens, inputs)), new_team(threads)
    out = carray(simd.pointer(out_at, like), (tokens, matrices[0].outputs))
    lead(team, _multiply_once, 1, ((out, x, matrices, like), team))
