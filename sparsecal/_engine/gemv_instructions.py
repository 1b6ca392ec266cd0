"""The GEMV's inner loop: it adds `UNROLLED_ROWS` packed rows, each times its input, to the sums.

The loop works on integers, which takes fewer instructions than converting each quantized value to
a float. A factor is a row's input times one of its group scales. In each group, the factors of the
rows are rounded to 16-bit integers, relative to the largest of them, which changes a sum by about
2e-5 of its size. One instruction then multiplies two rows' quantized values by their factors, and
adds the two results.

On many CPUs, decoding at 4 bits is bound by these instructions. So everything that can wait is left
to `emit_finish`, which runs once, after all the row blocks.
"""

import itertools
from functools import partial, reduce

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.tiles import (
    GROUPS,
    SCALE_PREFIX,
    TILE,
    TILE_BYTES,
    emit_group_scales,
    emit_zero_points,
    first_output,
)
from sparsecal._jit import simd
from sparsecal._jit.vectors import F32, I16, I32, I64, Vectors, as_intrinsic

# A row block has this many rows, for which the sums are loaded and stored only once.
UNROLLED_ROWS = 8
# A row's factors for two tiles are rounded together, since those eight fill an AVX2 register.
_FACTOR_LANES = 2 * GROUPS
# The buffer of factors has this many 32-bit values. It holds one such register for each pair of
# rows, and then one register of the fp32 scales that turn the integer sums back into floats.
_BUFFER_SIZE = (UNROLLED_ROWS // 2 + 1) * _FACTOR_LANES
# Masking an fp32 value with this leaves the largest power of two that does not exceed its size.
_EXPONENT_MASK = 0x7F800000
# These are the bits of 2**-63. A smaller power of two would lead to slow subnormal numbers.
_MIN_POWER_BITS = 64 << 23
# The largest factor's power of two is scaled to this value. The factor itself is less than twice
# that power, and so fits 16 bits. Inputs keep 16 bits because 8-bit inputs, although a third faster
# when the weights come from a cache, are only 3% faster when the weights come from memory.
_SCALED_POWER = 16383.0
# A prefetch is a pointer, and an offset from it in bytes.
Prefetch = tuple[ir.Value, int]


def _float_bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _field_shifts(bits: int) -> list[int]:
    """Return how many bits too high `_emit_tile` leaves each field of a word.

    A field is masked where it lies, which saves a shift. Only the top field is shifted down, since
    it would otherwise reach the sign bit.
    """
    return [*range(0, 16 - bits, bits), 0]


def _part(items: list[Prefetch], index: int, parts: int) -> list[Prefetch]:
    """Cut a list into nearly equal parts, and return one of them."""
    return items[len(items) * index // parts : len(items) * (index + 1) // parts]


def _row_pointers(builder: ir.IRBuilder, packed: ir.Value, starts: ir.Value) -> list[ir.Value]:
    offsets = (builder.load(builder.gep(starts, [I64(row)])) for row in range(UNROLLED_ROWS))
    return [builder.gep(packed, [offset]) for offset in offsets]


def emit_row_block(
    builder: ir.IRBuilder,
    sums: ir.Value,
    factor_sums: ir.Value,
    packed: ir.Value,
    starts: ir.Value,
    inputs: ir.Value,
    count: ir.Value,
    next_packed: ir.Value,
    next_starts: ir.Value,
    has_zero_points: ir.Value,
    *,
    bits: int,
    lanes: int,
    vnni: bool,
) -> None:
    """Emit code that adds some tiles of one row block to one token's sums.

    Args:
        builder: The LLVM builder to append to.
        sums: Points to the sums, fp32 [count, TILE]. `emit_finish` must correct them afterwards.
        factor_sums: Points to the running totals of the factors times their zero points, which
            count in quarters. It is fp32 [count rounded up to an even number, GROUPS].
        packed: Points into the packed matrix. Row r's first tile is at `packed + starts[r]`.
        starts: Points to the rows' byte offsets, int64 [UNROLLED_ROWS].
        inputs: Points to the rows' inputs, fp32 [UNROLLED_ROWS].
        count: The number of tiles to add in each row.
        next_packed: Meanwhile, `count` tiles are prefetched from `next_packed + next_starts[r]`.
        next_starts: Points to the byte offsets of the rows to prefetch.
        has_zero_points: 1 if the group words hold zero points, and 0 if the matrix is symmetric.
        bits: The size of one quantized value.
        lanes: The number of 32-bit values in one register.
        vnni: Whether the CPU has VNNI instructions.
    """
    vectors, tile_size = Vectors(builder, lanes), TILE_BYTES[bits]
    rows = _row_pointers(builder, packed, starts)
    factors = cgutils.alloca_once(builder, I32, _BUFFER_SIZE)

    def add_tiles(first_tile: ir.Value, tile_count: int) -> None:
        """Add one or two tiles of every row."""

        def advance(pointer: ir.Value, per_tile: int) -> ir.Value:
            return builder.gep(pointer, [builder.mul(first_tile, I64(per_tile))])

        tiles = [advance(row, tile_size) for row in rows]
        to_next = (tile_count - 1) * tile_size
        group_words = [_load_group_words(vectors, tile, to_next, bits) for tile in tiles]
        totals = advance(factor_sums, GROUPS)
        _emit_factors(vectors, factors, totals, group_words, inputs, has_zero_points, bits)
        # The multiplications need all the registers for themselves.
        vectors.keep_in_memory(factors)
        lines, ahead = -(-tile_count * tile_size // 64), advance(next_packed, tile_size)
        last_bytes = [tile_count * tile_size * (line + 1) // lines - 1 for line in range(lines)]
        prefetches = list(itertools.product(_row_pointers(builder, ahead, next_starts), last_bytes))
        for tile in range(tile_count):
            row_tiles = [builder.gep(pointer, [I64(tile * tile_size)]) for pointer in tiles]
            tile_sums = builder.gep(advance(sums, TILE), [I64(tile * TILE)])
            tile_factors = builder.gep(factors, [I64(tile * GROUPS)])
            due = _part(prefetches, tile, tile_count)
            _emit_tile(vectors, tile_sums, row_tiles, tile_factors, due, bits, vnni)

    # The tiles are added in pairs, and an odd last tile is added alone.
    with cgutils.for_range(builder, builder.lshr(count, I64(1))) as loop:
        add_tiles(builder.add(loop.index, loop.index), 2)
    with builder.if_then(builder.trunc(count, ir.IntType(1))):
        add_tiles(builder.sub(count, I64(1)), 1)


def _load_group_words(vectors: Vectors, tile: ir.Value, to_next: int, bits: int) -> ir.Value:
    """Load the last eight words of a tile, and of another one `to_next` bytes further on.

    The last four of each eight are the tile's group words, which `interleave` takes as half 1.
    """
    ends = [vectors.load(tile, start + TILE_BYTES[bits] - 16, I16, 8) for start in (0, to_next)]
    return vectors.shuffle(ends[0], list(range(16)), ends[1])


def _emit_factors(
    registers: Vectors,
    out: ir.Value,
    factor_sums: ir.Value,
    group_words: list[ir.Value],
    inputs: ir.Value,
    has_zero_points: ir.Value,
    bits: int,
) -> None:
    """Emit code that fills the buffer `out` with the rounded factors for two tiles of every row.

    `group_words` has each row's result of `_load_group_words`. What the zero points will add to the
    sums is added to `factor_sums` [2, GROUPS], so that `emit_finish` can subtract it.
    """
    builder = registers.builder
    vectors = Vectors(builder, _FACTOR_LANES, is_x86=registers.is_x86)
    integers, floats, factors = vectors.integers, vectors.floats, []
    for row, words in enumerate(group_words):
        prefixed = vectors.view(vectors.interleave(words, words.type(SCALE_PREFIX >> 16), 1), I32)
        scales = emit_group_scales(builder, prefixed, has_zero_points)
        factors.append(builder.fmul(scales, vectors.repeat(vectors.load(inputs, row, F32, 1))))
    powers = (builder.and_(vectors.view(f, I32), integers(_EXPONENT_MASK)) for f in factors)
    power = reduce(vectors.maximum, powers, integers(_MIN_POWER_BITS))
    # This is `_SCALED_POWER / power`, since subtracting the bits of a power of two divides by it.
    inverse = builder.sub(integers(_float_bits(_SCALED_POWER) + _float_bits(1) - 2**32), power)
    rounded = [vectors.round_product(factor, vectors.view(inverse, F32)) for factor in factors]
    # Each lane gets the factor of an even row in its low word, and of the next row in its high one.
    order = [word + word % 2 * 2 * _FACTOR_LANES for word in range(2 * _FACTOR_LANES)]
    total = integers(None)
    for pair in range(UNROLLED_ROWS // 2):
        low, high = rounded[2 * pair], builder.shl(rounded[2 * pair + 1], integers(16))
        paired = vectors.shuffle(vectors.view(low, I16), order, vectors.view(high, I16))
        vectors.store(out, pair * _FACTOR_LANES, paired)
        words = vectors.interleave(group_words[2 * pair], group_words[2 * pair + 1], 1)
        zero_points = emit_zero_points(builder, words, has_zero_points, bits)
        total = vectors.add_pairs(total, paired, zero_points, vnni=False)
    scale = builder.fmul(vectors.view(power, F32), floats(1 / _SCALED_POWER))
    vectors.store(out, _BUFFER_SIZE - _FACTOR_LANES, scale)
    vectors.accumulate(factor_sums, 0, total, scale)


def _emit_tile(
    vectors: Vectors,
    sums: ir.Value,
    tiles: list[ir.Value],
    buffer: ir.Value,
    prefetches: list[Prefetch],
    bits: int,
    vnni: bool,
) -> None:
    """Emit code that adds one tile of each row, times its factors in `buffer`, to 128 sums.

    The `prefetches` are spread evenly over that code.
    """
    builder, lanes, words = vectors.builder, vectors.lanes, vectors.words
    starts = range(0, _BUFFER_SIZE, _FACTOR_LANES)
    *factors, scale = (vectors.repeat(vectors.load(buffer, start, I32, GROUPS)) for start in starts)
    factors, scale = [vectors.view(factor, I16) for factor in factors], vectors.view(scale, F32)

    finished = itertools.count()

    def store_sums(first: int, total: ir.Value) -> None:
        """Add one register of integer sums to the outputs from `first` on, and prefetch a little.

        A burst of prefetches would stall the multiplications. So would prefetching into an L1 cache
        that can wait for only a few lines at once.
        """
        vectors.accumulate(sums, first, total, scale)
        for pointer, offset in _part(prefetches, next(finished), TILE // lanes):
            vectors.prefetch(pointer, offset, cache_level=1 if simd.HAS_DEEP_MISS_QUEUE else 2)

    def extract(packed: ir.Value, field: int) -> ir.Value:
        """Return one field of every word, shifted as `_field_shifts` says."""
        if field == 16 // bits - 1:
            return builder.lshr(packed, words(16 - bits))
        return builder.and_(packed, words(((1 << bits) - 1) << (field * bits)))

    def add_by_pairs(offset: int) -> None:
        """Add one register of words from each row, with x86's instruction for pairs of words."""
        for half in (0, 1):
            # AVX2 has too few registers to keep the words, and so loads them again for each half.
            if half == 0 or lanes == 8:
                loaded = [vectors.load(tile, offset, I16, words.count) for tile in tiles]
            even_rows = range(0, UNROLLED_ROWS, 2)
            pairs = [vectors.interleave(loaded[row], loaded[row + 1], half) for row in even_rows]
            for field in range(16 // bits):
                total = vectors.integers(None)
                for pair, factor in zip(pairs, factors, strict=True):
                    total = vectors.add_pairs(total, extract(pair, field), factor, vnni)
                store_sums(first_output(bits, offset, half, field), total)

    def add_by_rows(offset: int) -> None:
        """Add one register of words from each row on NEON, which has no instruction for pairs.

        One NEON instruction instead widens, multiplies and accumulates half a register.
        """
        loaded = [vectors.load(tile, offset, I16, words.count) for tile in tiles]
        for field in range(16 // bits):
            values = [extract(packed, field) for packed in loaded]
            for half in (0, 1):
                total = vectors.integers(None)
                for row, row_values in enumerate(values):
                    factor = vectors.shuffle(factors[row // 2], [*range(row % 2, 8, 2)] * 2)
                    total = vectors.add_half(total, row_values, factor, half)
                store_sums(first_output(bits, offset, half, field), total)

    add_register = add_by_rows if lanes == 4 else add_by_pairs
    for offset in range(0, TILE * bits // 8, 4 * lanes):
        add_register(offset)


def emit_finish(
    builder: ir.IRBuilder, sums: ir.Value, factor_sums: ir.Value, *, bits: int, lanes: int
) -> None:
    """Emit code that corrects one tile's sums for the fields' shifts and for the zero points."""
    vectors = Vectors(builder, lanes)
    totals = vectors.repeat(vectors.load(factor_sums, 0, F32, GROUPS))
    correction = builder.fmul(totals, vectors.floats(-0.25))
    for offset in range(0, TILE * bits // 8, 4 * lanes):
        for half in (0, 1):
            for field, shift in enumerate(_field_shifts(bits)):
                first = first_output(bits, offset, half, field)
                raw, unshift = vectors.load(sums, first, F32, lanes), vectors.floats(0.5**shift)
                vectors.store(sums, first, vectors.multiply_add(raw, unshift, correction))


_for_this_cpu = partial(as_intrinsic, lanes=simd.REGISTER_LANES)
add_int4 = _for_this_cpu(emit_row_block, bits=4, vnni=simd.HAS_VNNI)
add_int8 = _for_this_cpu(emit_row_block, bits=8, vnni=simd.HAS_VNNI)
finish_int4, finish_int8 = _for_this_cpu(emit_finish, bits=4), _for_this_cpu(emit_finish, bits=8)
