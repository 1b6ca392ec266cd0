"""How rounded weights are laid out.

A packed matrix is uint8 [rows, tiles * tile_bytes]: one row for each input, so that a masked input
skips its steps along with its weights. Any second rows follow all the first ones, and a weight is
the sum of its two. A tile serves 128 outputs. It holds their levels, and then four bf16 steps, one
for each group of 32 outputs. For output `o` of a tile,

    weight = level[o] * step[o % 4] * (a scale that this output has in every row)

A level is stored plus 8 or plus 128, in a field of a 16-bit word; `PLACES` says which. The order is
the one in which vector instructions leave the sums, with 4, 8 or 16 lanes to a register. A group is
every fourth output, so one vector of steps fits all the vectors of a tile.
"""

import numpy as np
from llvmlite import ir

from sparsecal._engine.decoder import Array
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for
from sparsecal._jit.vectors import F32, I16, I32, Vectors, callable_from_kernels
from sparsecal._schemes import Scheme

TILE = 128
GROUPS = 4
TILE_BYTES = {bits: TILE * bits // 8 + 2 * GROUPS for bits in (4, 8)}


def _places(bits: int) -> np.ndarray:
    """[128, 2]: for each output, the number of its word in the tile, and its field's lowest bit."""
    run, lane = np.divmod(np.arange(TILE), 16)
    half, field = np.divmod(run, 16 // bits)
    word = half // 2 * 32 + lane // 4 * 8 + half % 2 * 4 + lane % 4
    return np.stack([word, field * bits], axis=1)


PLACES = np.stack([_places(4), _places(8)])  # indexed by bits // 8


def first_output(bits: int, offset: int, half: int, field: int) -> int:
    """Where the outputs begin of one field of half the words in the register at byte `offset`."""
    place = [offset // 2 + 4 * half, field * bits]
    return PLACES[bits // 8].tolist().index(place)


# For `simd.pointer`: the types of packed rows, of the outputs' scales, and of a list of inputs.
BYTES, BF16, NUMBERS = np.empty(0, np.uint8), simd.FORMATS["bfloat16"], np.empty(0, np.uint32)


def tile_count(outputs: int) -> int:
    return -(-outputs // TILE)


def bits_of(rows: Array, outputs: int) -> int:
    return 4 if rows.shape[1] == tile_count(outputs) * TILE_BYTES[4] else 8


def tile_bytes(outputs: int, width: Scheme) -> int:
    """Of one row."""
    return tile_count(outputs) * TILE_BYTES[width.bits]


def packed_shape(inputs: int, outputs: int, width: Scheme, chosen: Array | None) -> tuple[int, int]:
    """`chosen` [..., count] lists the inputs that have a second row, if only some do."""
    seconds = int(inputs * width.residual_fraction) if chosen is None else chosen.shape[-1]
    return inputs + seconds, tile_bytes(outputs, width)


@helper(inline="always")
def row_bytes(outputs: int, bits: int) -> int:
    return -(-outputs // TILE) * (TILE * bits // 8 + 2 * GROUPS)


@helper(inline="always")
def stored_weight(rows: np.ndarray, row: int, output: int, bits: int) -> np.float32:
    """Level times step."""
    size, own = TILE * bits // 8, output % TILE
    at = row_bytes(output - own, bits)
    word, shift = PLACES[bits // 8, own]
    level = (rows[row, at + 2 * word + shift // 8] >> shift % 8 & (1 << bits) - 1) - (1 << bits - 1)
    at += size + own % GROUPS * 2
    step = np.uint32(np.uint32(rows[row, at]) << 16 | np.uint32(rows[row, at + 1]) << 24)
    return np.float32(level) * step.view(np.float32)


def _emit_weights(
    builder: ir.IRBuilder,
    out: ir.Value,
    tile: ir.Value,
    scales: ir.Value,
    bits: int,
    lanes: int,
) -> None:
    """Write one tile's 128 weights to `out`, given their outputs' `scales`."""
    vectors = Vectors(builder, lanes)
    words, integers, floats = vectors.words, vectors.integers, vectors.floats
    stored = builder.zext(
        vectors.load(tile, TILE * bits // 8, I16, GROUPS), ir.VectorType(I32, GROUPS)
    )
    steps = vectors.view(builder.shl(vectors.repeated(stored), integers(16)), F32)
    for offset in range(0, TILE * bits // 8, 4 * lanes):
        loaded = vectors.load(tile, offset, I16, words.count)
        for half in (0, 1):
            wide = vectors.view(vectors.zip(loaded, words(None), half), I32)
            for field in range(16 // bits):
                own = builder.lshr(wide, integers(field * bits))
                own = builder.and_(own, integers((1 << bits) - 1))
                levels = builder.sitofp(builder.sub(own, integers(1 << bits - 1)), floats)
                first = first_output(bits, offset, half, field)
                scale = vectors.load(scales, first, F32, lanes)
                weights = builder.fmul(builder.fmul(levels, steps), scale)
                builder.store(weights, vectors.at(out, first, floats), align=1)


_read_int4_tile, _read_int8_tile = (
    callable_from_kernels(_emit_weights, bits=bits, lanes=simd.REGISTER_LANES) for bits in (4, 8)
)


@helper
def _unpack_rows(
    begin: int,
    end: int,
    out: np.ndarray,
    rows: np.ndarray,
    scales: np.ndarray,
    first_tile: int,
    bits: int,
) -> None:
    width = out.shape[1]
    for row in range(begin, end):
        for first in range(0, width, TILE):
            offset = row * rows.shape[1] + row_bytes(first_tile * TILE + first, bits)
            places = (out, row * width + first), (rows, offset), (scales, first)
            if bits == 4:
                _read_int4_tile(places)
            else:
                _read_int8_tile(places)


@kernel
def unpack_tiles(
    out: np.ndarray, rows: np.ndarray, scales: np.ndarray, first_tile: int, bits: int
) -> None:
    parallel_for(_unpack_rows, len(out), (out, rows, scales, first_tile, bits))
