"""The instructions that multiply packed weights by many tokens at once, on x86.

A panel is one tile of up to `DEPTH` inputs, unpacked to 16-bit integers, with the weights of two
neighbouring inputs side by side. The tokens are rounded to 16-bit integers too. One instruction
then does twice the multiplications that it would in fp32.

A sum is at most the product of the two vectors' lengths, and both are scaled so that this fits 32
bits. Rounding them moves it by about 4e-4 of its size, a third of what storing it as bf16 does.
"""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.tiles import GROUPS, TILE, first_output
from sparsecal._jit import simd
from sparsecal._jit.vectors import F32, I16, I32, I64, ROUNDER, Vectors, callable_from_kernels

DEPTH = 256
PAIRS = DEPTH // 2
TOKENS = 6  # how many share each load of a panel
# How many outputs they serve at a time. The sums then fill three quarters of the registers.
COLUMNS = {8: 16, 16: 64}
LARGEST = 32700.0  # a 16-bit integer, with room for rounding

_LEAST_LENGTH = 1e-15  # a smaller one's square is no longer a normal number


def emit_panel(
    builder: ir.IRBuilder,
    panel: ir.Value,
    worths: ir.Value,
    tile: ir.Value,
    stride: ir.Value,
    count: ir.Value,
    second: ir.Value,
    *,
    bits: int,
    rows_per_input: int,
    lanes: int,
) -> None:
    """Unpack `count` tiles that lie `stride` bytes apart, each plus the one `second` bytes on.

    `panel` is int32 [TILE / columns, PAIRS, columns]. `worths` gets, for each group, the float that
    a weight of 1 stands for.
    """
    vectors, columns = Vectors(builder, lanes), COLUMNS[lanes]
    words, floats = vectors.words, ir.VectorType(F32, 2 * GROUPS)
    pairs, last = builder.lshr(builder.add(count, I64(1)), I64(1)), builder.sub(count, I64(1))

    def tiles_of(pair: ir.Value) -> list[list[ir.Value]]:
        """[rows per input][2]. A last input with no neighbour is taken twice, and meets a zero."""
        even = builder.add(pair, pair)
        odd = builder.select(builder.icmp_signed("<", even, last), builder.add(even, I64(1)), even)
        firsts = [builder.gep(tile, [builder.mul(each, stride)]) for each in (even, odd)]
        return [firsts, [builder.gep(each, [second]) for each in firsts]][:rows_per_input]

    def steps_of(two: list[ir.Value]) -> ir.Value:
        """[4 groups x 2 inputs]"""
        even, odd = (vectors.load(each, TILE * bits // 8, I16, GROUPS) for each in two)
        mixed = vectors.pick(even, [at // 2 + at % 2 * GROUPS for at in range(2 * GROUPS)], odd)
        wide = builder.zext(mixed, ir.VectorType(I32, 2 * GROUPS))
        return vectors.view(builder.shl(wide, wide.type(16)), F32)

    # No level is below -2**(bits - 1), so the steps bound the length of each output's weights.
    squares = cgutils.alloca_once_value(builder, floats(_LEAST_LENGTH**2))
    with cgutils.for_range(builder, pairs) as loop:
        sizes = [vectors.call("llvm.fabs.v8f32", floats, steps_of(t)) for t in tiles_of(loop.index)]
        size = sizes[0] if rows_per_input == 1 else builder.fadd(*sizes)
        builder.store(vectors.multiply_add(size, size, builder.load(squares)), squares)
    total = builder.load(squares)
    total = builder.fadd(total, vectors.pick(total, [at ^ 1 for at in range(2 * GROUPS)]))
    length = vectors.call("llvm.sqrt.v8f32", floats, total)
    worth = builder.fmul(length, floats(2 ** (bits - 1) / LARGEST))
    worth = vectors.pick(worth, list(range(0, 2 * GROUPS, 2)))
    builder.store(worth, vectors.at(worths, 0, worth.type), align=1)
    unit = builder.fdiv(floats(LARGEST), length)

    def unpacked(two: list[ir.Value]) -> dict[int, ir.Value]:
        """{first output: a register of its and the next outputs' weights}"""
        rounded = vectors.view(vectors.multiply_add(steps_of(two), unit, floats(ROUNDER)), I32)
        steps = vectors.view(builder.trunc(rounded, ir.VectorType(I16, 2 * GROUPS)), I32)
        steps, found = vectors.view(vectors.repeated(steps), I16), {}
        sign_bits = words(sum(1 << at for at in range(bits - 1, 16, bits)) - 2**16)
        for offset in range(0, TILE * bits // 8, 4 * lanes):
            loaded = (vectors.load(each, offset, I16, words.count) for each in two)
            even, odd = (builder.xor(each, sign_bits) for each in loaded)  # undoes their offset
            for half in (0, 1):
                both = vectors.zip(even, odd, half)
                for field in range(16 // bits):  # each is moved to the top of its word
                    level = builder.shl(both, words(16 - bits - field * bits))
                    level = builder.and_(level, words(-(1 << 16 - bits)))
                    first = first_output(bits, offset, half, field)
                    found[first] = vectors.high_product(level, steps)
        return found

    with cgutils.for_range(builder, pairs) as loop:
        own = builder.gep(panel, [builder.mul(loop.index, I64(columns))])
        first_rows, *others = map(unpacked, tiles_of(loop.index))
        for first, weights in first_rows.items():
            for second_rows in others:
                weights = builder.add(weights, second_rows[first])
            place = first // columns * PAIRS * columns + first % columns
            builder.store(weights, vectors.at(own, place, words), align=1)


def emit_block(
    builder: ir.IRBuilder,
    sums: ir.Value,
    stride: ir.Value,
    panel: ir.Value,
    worths: ir.Value,
    x: ir.Value,
    x_worths: ir.Value,
    pairs: ir.Value,
    *,
    lanes: int,
    vnni: bool,
) -> None:
    """Add `x` [TOKENS, PAIRS] times some columns of a panel to `sums`, a row every `stride`."""
    vectors, columns = Vectors(builder, lanes), COLUMNS[lanes]
    integers, floats = vectors.integers, vectors.floats
    totals = {
        (token, first): cgutils.alloca_once_value(builder, integers(None))
        for token in range(TOKENS)
        for first in range(0, columns, lanes)
    }
    with cgutils.for_range(builder, pairs) as loop:
        own_panel = builder.gep(panel, [builder.mul(loop.index, I64(columns))])
        own_x = builder.gep(x, [loop.index])
        for (token, first), total in totals.items():  # LLVM loads each operand only once
            weights = vectors.load(own_panel, first, I16, 2 * lanes)
            pair = vectors.view(vectors.repeated(vectors.load(own_x, token * PAIRS, I32, 1)), I16)
            builder.store(vectors.add_pairs(builder.load(total), weights, pair, vnni), total)
    worth = vectors.repeated(vectors.load(worths, 0, F32, GROUPS))
    for (token, first), total in totals.items():
        scale = builder.fmul(worth, vectors.repeated(vectors.load(x_worths, token, F32, 1)))
        place = vectors.at(builder.gep(sums, [builder.mul(stride, I64(token))]), first, floats)
        added = builder.sitofp(builder.load(total), floats)
        after = vectors.multiply_add(added, scale, builder.load(place, align=1))
        builder.store(after, place, align=1)


_for_this_cpu = partial(callable_from_kernels, lanes=simd.REGISTER_LANES)
unpack_int8 = _for_this_cpu(emit_panel, bits=8, rows_per_input=1)
unpack_int4 = _for_this_cpu(emit_panel, bits=4, rows_per_input=1)
unpack_both_rows = _for_this_cpu(emit_panel, bits=4, rows_per_input=2)
add_block = _for_this_cpu(emit_block, vnni=simd.HAS_VNNI)
