"""The instructions that multiply packed or 16-bit weights by many tokens at once, on x86.

A panel is one tile of up to `DEPTH` inputs, unpacked to 16-bit integers, with the weights of two
neighbouring inputs side by side. The tokens are rounded to 16-bit integers too. One instruction
then does twice the multiplications that it would in fp32.

A sum is at most the product of the two vectors' lengths, and both are scaled so that this fits 32
bits. Rounding them moves it by about 4e-4 of its size, a third of what storing it as bf16 does.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.tiles import GROUPS, TILE, TILE_BYTES, first_output
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper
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
    seconds: ir.Value,
    *,
    bits: int,
    lanes: int,
) -> None:
    """Unpack `count` tiles that lie `stride` bytes apart, each plus its second row's.

    That lies `seconds[input]` bytes further on, or there is none if this is 0.

    `panel` is int32 [TILE / columns, PAIRS, columns]. `worths` gets, for each output, the float
    that a weight of 1 stands for.
    """
    vectors, columns = Vectors(builder, lanes), COLUMNS[lanes]
    words, floats = vectors.words, ir.VectorType(F32, 2 * GROUPS)
    pairs, last = builder.lshr(builder.add(count, I64(1)), I64(1)), builder.sub(count, I64(1))
    zeros = ir.ArrayType(tile.type.pointee, TILE_BYTES[bits])(None)  # a tile whose steps are 0
    nothing = builder.bitcast(cgutils.alloca_once_value(builder, zeros), tile.type)

    def each_pair(add: Callable[[ir.Value, list[ir.Value], bool], None]) -> None:
        """Call `add(pair, its two tiles, is_second)` for the first rows, and for any second."""
        with cgutils.for_range(builder, pairs) as loop:
            even = builder.add(loop.index, loop.index)
            # A last input with no neighbour is taken twice, and meets a zero.
            odd = builder.add(even, builder.zext(builder.icmp_signed("<", even, last), I64))
            firsts = [builder.gep(tile, [builder.mul(each, stride)]) for each in (even, odd)]
            add(loop.index, firsts, False)
            offsets = [builder.load(builder.gep(seconds, [each])) for each in (even, odd)]
            with builder.if_then(cgutils.is_true(builder, builder.or_(*offsets))):
                two = [
                    builder.select(cgutils.is_true(builder, at), builder.gep(own, [at]), nothing)
                    for own, at in zip(firsts, offsets, strict=True)
                ]
                add(loop.index, two, True)

    def steps_of(two: list[ir.Value]) -> ir.Value:
        """[4 groups x 2 inputs]"""
        even, odd = (vectors.load(each, TILE * bits // 8, I16, GROUPS) for each in two)
        mixed = vectors.pick(even, [at // 2 + at % 2 * GROUPS for at in range(2 * GROUPS)], odd)
        wide = builder.zext(mixed, ir.VectorType(I32, 2 * GROUPS))
        return vectors.view(builder.shl(wide, wide.type(16)), F32)

    # No level is below -2**(bits - 1), so the steps bound the length of each output's weights.
    squares = cgutils.alloca_once_value(builder, floats(_LEAST_LENGTH**2))
    size = cgutils.alloca_once(builder, floats)

    def measure(_: ir.Value, two: list[ir.Value], is_second: bool) -> None:
        own = vectors.call("llvm.fabs.v8f32", floats, steps_of(two))
        # With a second row, the square grows from a * a to (a + b) * (a + b).
        other = vectors.multiply_add(builder.load(size), floats(2), own) if is_second else own
        builder.store(vectors.multiply_add(own, other, builder.load(squares)), squares)
        builder.store(own, size)

    each_pair(measure)
    total = builder.load(squares)
    total = builder.fadd(total, vectors.pick(total, [at ^ 1 for at in range(2 * GROUPS)]))
    length = vectors.call("llvm.sqrt.v8f32", floats, total)
    worth = builder.fmul(length, floats(2 ** (bits - 1) / LARGEST))
    worth = vectors.pick(worth, list(range(0, 2 * GROUPS, 2)) * (TILE // GROUPS))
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

    def store(pair: ir.Value, two: list[ir.Value], is_second: bool) -> None:
        own = builder.gep(panel, [builder.mul(pair, I64(columns))])
        for first, weights in unpacked(two).items():
            place = vectors.at(own, first // columns * PAIRS * columns + first % columns, words)
            total = builder.add(weights, builder.load(place, align=1)) if is_second else weights
            builder.store(total, place, align=1)

    each_pair(store)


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
    tokens: int,
    lanes: int,
    vnni: bool,
) -> None:
    """Add `x` [tokens, PAIRS] times some columns of a panel to `sums`, a row every `stride`."""
    vectors, columns = Vectors(builder, lanes), COLUMNS[lanes]
    integers, floats = vectors.integers, vectors.floats
    totals = {
        (token, first): cgutils.alloca_once_value(builder, integers(None))
        for token in range(tokens)
        for first in range(0, columns, lanes)
    }
    with cgutils.for_range(builder, pairs) as loop:
        own_panel = builder.gep(panel, [builder.mul(loop.index, I64(columns))])
        own_x = builder.gep(x, [loop.index])
        for (token, first), total in totals.items():  # LLVM loads each operand only once
            weights = vectors.load(own_panel, first, I16, 2 * lanes)
            pair = vectors.view(vectors.repeated(vectors.load(own_x, token * PAIRS, I32, 1)), I16)
            builder.store(vectors.add_pairs(builder.load(total), weights, pair, vnni), total)
    for (token, first), total in totals.items():
        worth = vectors.load(worths, first, F32, lanes)
        scale = builder.fmul(worth, vectors.repeated(vectors.load(x_worths, token, F32, 1)))
        place = vectors.at(builder.gep(sums, [builder.mul(stride, I64(token))]), first, floats)
        added = builder.sitofp(builder.load(total), floats)
        after = vectors.multiply_add(added, scale, builder.load(place, align=1))
        builder.store(after, place, align=1)


_for_this_cpu = partial(callable_from_kernels, lanes=simd.REGISTER_LANES)
unpack_int4, unpack_int8 = (_for_this_cpu(emit_panel, bits=bits) for bits in (4, 8))
add_six, add_two = (_for_this_cpu(emit_block, tokens=n, vnni=simd.HAS_VNNI) for n in (TOKENS, 2))

WIDE = COLUMNS.get(simd.REGISTER_LANES, 16)  # this CPU's columns


_AHEAD = 8  # how many of a weight's rows further on to prefetch


@helper(inline="always")
def _pair(weights: np.ndarray, at: int, to_next: int) -> np.int32:
    low, high = np.uint16(weights[np.uint64(at)]), np.uint16(weights[np.uint64(at + to_next)])
    return np.int32(np.uint32(low) | np.uint32(high) << np.uint32(16))


@helper
def _gather(
    panel: np.ndarray,
    weights: np.ndarray,
    start: int,
    shape: tuple[int, int],
    strides: tuple[int, int],
) -> None:
    """Copy the floats into a panel's order, reading them as they lie. An odd last is doubled."""
    (count, outputs), (down, across) = shape, strides
    if outputs % WIDE:
        panel.fill(0)
    for output in range(outputs if down == 1 else 0):
        source, target = start + output * across, output // WIDE * PAIRS * WIDE + output % WIDE
        for at in range(0, count, simd.LANES):
            simd.prefetch(weights, source + _AHEAD * across + at)
        for pair in range(count // 2):
            panel[np.uint64(target + pair * WIDE)] = _pair(weights, source + 2 * pair, 1)
        if count % 2:
            panel[target + count // 2 * WIDE] = _pair(weights, source + count - 1, 0)
    for row in range(0, 0 if down == 1 else count, 2):
        source, to_next = start + row * down, down if row + 1 < count else 0
        for at in range(0, outputs, simd.LANES):
            simd.prefetch(weights, source + _AHEAD * down + at)
            simd.prefetch(weights, source + (_AHEAD + 1) * down + at)
        for first in range(0, outputs, WIDE):
            target = first * PAIRS + row // 2 * WIDE
            for at in range(min(WIDE, outputs - first)):
                panel[np.uint64(target + at)] = _pair(weights, source + first + at, to_next)


@helper(error_model="numpy", fastmath={"contract"})
def round_floats(
    panel: np.ndarray,
    worths: np.ndarray,
    weights: np.ndarray,
    start: int,
    shape: tuple[int, int],
    strides: tuple[int, int],
) -> None:
    """Make a panel as `emit_panel` does, of 16-bit floats [inputs, outputs] from index `start`."""
    _gather(panel, weights, start, shape, strides)
    (count, outputs), words = shape, panel.view(weights.dtype)
    squares, pairs = np.empty(2 * WIDE, np.float32), -(-count // 2)
    for first in range(0, outputs, WIDE):
        start = first * DEPTH
        for part in range(0, 2 * WIDE, simd.LANES):
            total = simd.zeros()
            for pair in range(pairs):
                total = simd.add_squares(simd.load(words, start + pair * 2 * WIDE + part), total)
            simd.store(squares, part, total)
        for at in range(WIDE):
            length = np.sqrt(squares[2 * at] + squares[2 * at + 1] + np.float32(_LEAST_LENGTH**2))
            worths[first + at] = length / np.float32(LARGEST)
            squares[2 * at] = squares[2 * at + 1] = np.float32(LARGEST) / length
        for part in range(0, 2 * WIDE, simd.LANES):
            units = simd.load(squares, part)
            for pair in range(pairs):
                at = start + pair * 2 * WIDE + part
                simd.store_rounded(words, at, simd.load(words, at), units)
