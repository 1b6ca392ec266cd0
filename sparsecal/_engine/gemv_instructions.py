"""The instructions that add `UNROLLED_ROWS` packed rows, each times its input, to one token's sums.

They work on integers, which takes fewer instructions than converting each level. The rows' factors
(input times step) are rounded to 16 bits of the largest of them, which moves a sum by about 2e-5 of
its size. One instruction then multiplies two rows' levels and adds the two products.

Decoding at 4 bits is bound by these instructions on many CPUs, so all that can wait is left to
`emit_finish`, which runs once for all the passes.
"""

from functools import partial, reduce

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.tiles import GROUPS, TILE, TILE_BYTES, first_output
from sparsecal._jit import simd
from sparsecal._jit.vectors import F32, I16, I32, I64, ROUNDER, Vectors, callable_from_kernels

UNROLLED_ROWS = 8
_RUN = 2 * GROUPS  # two tiles' factors are rounded together, which fills a register
_FACTORS = (
    UNROLLED_ROWS // 2 + 1
) * _RUN  # int32 values: a run for each pair of rows, and the worths
_EXPONENT = 0x7F800000
_LEAST_POWER = 64 << 23  # the bits of 2**-63: smaller factors would lead to slow subnormals
_UNIT = 16383.0  # what the largest factor's power of two becomes, so that twice that fits 16 bits


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _shifts(bits: int) -> list[int]:
    """A field is masked where it lies, which saves a shift. The last would reach the sign bit."""
    return [*range(0, 16 - bits, bits), 0]


def _rows_of(builder: ir.IRBuilder, packed: ir.Value, starts: ir.Value) -> list[ir.Value]:
    offsets = (builder.load(builder.gep(starts, [I64(row)])) for row in range(UNROLLED_ROWS))
    return [builder.gep(packed, [each]) for each in offsets]


def emit_row_block(
    builder: ir.IRBuilder,
    sums: ir.Value,
    offsets: ir.Value,
    packed: ir.Value,
    starts: ir.Value,
    inputs: ir.Value,
    count: ir.Value,
    wanted: ir.Value,
    wanted_starts: ir.Value,
    *,
    bits: int,
    lanes: int,
    vnni: bool,
) -> None:
    """Add `count` tiles of the rows at `packed + starts[row]` to `sums` and `offsets`.

    Meanwhile, as many tiles are fetched of the rows at `wanted + wanted_starts[row]`.
    """
    vectors, size = Vectors(builder, lanes), TILE_BYTES[bits]
    rows, factors = _rows_of(builder, packed, starts), cgutils.alloca_once(builder, I32, _FACTORS)

    def add_tiles(first: ir.Value, together: int) -> None:
        def moved(pointer: ir.Value, per_tile: int) -> ir.Value:
            return builder.gep(pointer, [builder.mul(first, I64(per_tile))])

        tiles = [moved(row, size) for row in rows]
        to_next = (together - 1) * size
        _emit_factors(builder, factors, moved(offsets, GROUPS), tiles, to_next, inputs, bits)
        vectors.keep_in_memory(factors)  # the product needs all the registers for itself
        lines = -(-together * size // 64)
        for tile in range(together):
            for row in _rows_of(builder, moved(wanted, size), wanted_starts):
                for line in range(lines * tile // together, lines * (tile + 1) // together):
                    # The first cache can wait for few lines at once, and would hold up the product.
                    vectors.prefetch(row, together * size * (line + 1) // lines - 1, cache=2)
            own = [builder.gep(each, [I64(tile * size)]) for each in tiles]
            own_sums = builder.gep(moved(sums, TILE), [I64(tile * TILE)])
            own_factors = builder.gep(factors, [I64(tile * GROUPS)])
            _emit_product(vectors, own_sums, own, own_factors, bits, vnni)

    with cgutils.for_range(builder, builder.lshr(count, I64(1))) as loop:
        add_tiles(builder.add(loop.index, loop.index), 2)
    with builder.if_then(builder.trunc(count, ir.IntType(1))):
        add_tiles(builder.sub(count, I64(1)), 1)


def _emit_factors(
    builder: ir.IRBuilder,
    out: ir.Value,
    offsets: ir.Value,
    tiles: list[ir.Value],
    to_next: int,
    inputs: ir.Value,
    bits: int,
) -> None:
    """Round the factors of each row's tile and of the one `to_next` bytes on, into `out`.

    Their totals are added to `offsets` [2 tiles, GROUPS], since stored levels are all too high.
    """
    vectors = Vectors(builder, _RUN)
    integers, floats, factors = vectors.integers, vectors.floats, []
    for row, tile in enumerate(tiles):
        # The last eight words of each tile end with its steps.
        own, other = (vectors.load(tile, at + TILE_BYTES[bits] - 16, I16, 8) for at in (0, to_next))
        words = vectors.pick(own, list(range(16)), other)
        steps = vectors.view(vectors.zip(words.type(None), words, 1), F32)
        factors.append(builder.fmul(steps, vectors.repeated(vectors.load(inputs, row, F32, 1))))
    powers = (builder.and_(vectors.view(each, I32), integers(_EXPONENT)) for each in factors)
    power = reduce(vectors.larger, powers, integers(_LEAST_POWER))
    # Subtracting the bits of a power of two divides by it.
    inverse = vectors.view(builder.sub(integers(_bits_of(_UNIT) + _bits_of(1) - 2**32), power), F32)
    rounded = [
        vectors.view(vectors.multiply_add(each, inverse, floats(ROUNDER)), I32) for each in factors
    ]
    for pair in range(UNROLLED_ROWS // 2):
        low, high = rounded[2 * pair], builder.shl(rounded[2 * pair + 1], integers(16))
        order = [at + at % 2 * 2 * _RUN for at in range(2 * _RUN)]
        both = vectors.pick(vectors.view(low, I16), order, vectors.view(high, I16))
        builder.store(both, vectors.at(out, pair * _RUN, both.type), align=1)
    worth = builder.fmul(vectors.view(power, F32), floats(1 / _UNIT))
    builder.store(worth, vectors.at(out, _FACTORS - _RUN, floats), align=1)
    total = reduce(builder.add, rounded, integers(-UNROLLED_ROWS * _bits_of(ROUNDER) % 2**32))
    place = vectors.at(offsets, 0, floats)
    before = builder.load(place, align=1)
    builder.store(
        vectors.multiply_add(builder.sitofp(total, floats), worth, before), place, align=1
    )


def _emit_product(
    vectors: Vectors,
    sums: ir.Value,
    tiles: list[ir.Value],
    rounded: ir.Value,
    bits: int,
    vnni: bool,
) -> None:
    """Add one tile of each row to the 128 floats at `sums`, given their factors."""
    builder, lanes, words, floats = vectors.builder, vectors.lanes, vectors.words, vectors.floats
    *pairs, worth = (
        vectors.repeated(vectors.load(rounded, at, I32, GROUPS)) for at in range(0, _FACTORS, _RUN)
    )
    factors, worth = [vectors.view(each, I16) for each in pairs], vectors.view(worth, F32)

    def field_of(pairs: ir.Value, field: int) -> ir.Value:
        if field == 16 // bits - 1:
            return builder.lshr(pairs, words(16 - bits))
        return builder.and_(pairs, words((1 << bits) - 1 << field * bits))

    def add(total: ir.Value, first: int) -> None:
        place = vectors.at(sums, first, floats)
        before = builder.load(place, align=1)
        after = vectors.multiply_add(builder.sitofp(total, floats), worth, before)
        builder.store(after, place, align=1)

    def by_pairs(offset: int) -> None:
        for half in (0, 1):  # each loads the words again, since AVX2 has no registers to keep them
            loaded = [vectors.load(each, offset, I16, words.count) for each in tiles]
            pairs = [
                vectors.zip(loaded[row], loaded[row + 1], half)
                for row in range(0, UNROLLED_ROWS, 2)
            ]
            for field in range(16 // bits):
                total = vectors.integers(None)
                for own, factor in zip(pairs, factors, strict=True):
                    total = vectors.add_pairs(total, field_of(own, field), factor, vnni)
                add(total, first_output(bits, offset, half, field))

    def by_rows(offset: int) -> None:
        """NEON adds no pairs, but one instruction widens, multiplies and adds half a register."""
        loaded = [vectors.load(each, offset, I16, words.count) for each in tiles]
        for field in range(16 // bits):
            levels = [field_of(each, field) for each in loaded]
            for half in (0, 1):
                total = vectors.integers(None)
                for row, own in enumerate(levels):
                    factor = vectors.pick(factors[row // 2], [*range(row % 2, 8, 2)] * 2)
                    total = vectors.add_half(total, own, factor, half)
                add(total, first_output(bits, offset, half, field))

    for offset in range(0, TILE * bits // 8, 4 * lanes):
        (by_rows if lanes == 4 else by_pairs)(offset)


def emit_finish(
    builder: ir.IRBuilder, sums: ir.Value, offsets: ir.Value, *, bits: int, lanes: int
) -> None:
    """Undo, in one tile's sums, the shifts of the fields and the offset of the stored levels."""
    vectors = Vectors(builder, lanes)
    floats = vectors.floats
    excess = vectors.repeated(vectors.load(offsets, 0, F32, GROUPS))
    excess = builder.fmul(excess, floats(-(2.0 ** (bits - 1))))
    for offset in range(0, TILE * bits // 8, 4 * lanes):
        for half in (0, 1):
            for field, shift in enumerate(_shifts(bits)):
                place = vectors.at(sums, first_output(bits, offset, half, field), floats)
                after = vectors.multiply_add(
                    builder.load(place, align=1), floats(0.5**shift), excess
                )
                builder.store(after, place, align=1)


_for_this_cpu = partial(callable_from_kernels, lanes=simd.REGISTER_LANES)
add_int4, add_int8 = (
    _for_this_cpu(emit_row_block, bits=bits, vnni=simd.HAS_VNNI) for bits in (4, 8)
)
finish_int4, finish_int8 = (_for_this_cpu(emit_finish, bits=bits) for bits in (4, 8))
