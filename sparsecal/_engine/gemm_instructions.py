"""The GEMM's inner loops on x86, which multiply quantized or 16-bit weights by many tokens.

A panel is a packed weight block: one tile of outputs for up to `DEPTH` inputs, converted to int16,
with the weights of two neighbouring inputs side by side. The tokens are quantized to int16 too. One
instruction then does twice as many multiplications as it would in fp32.

A dot product is at most the product of its two vectors' L2 norms, and both vectors are scaled so
that this bound fits 32 bits. Rounding them changes the result by about 4e-4 of its size, which is
a third of the error of storing the result as bf16.

With VNNI, one instruction does twice as many again on 8-bit values. `emit_narrow` turns a panel
into those. For inputs without outliers, rounding both sides to 8 bits changes the result by about
1e-2 of its size, which is a seventh of the error of int4 weights. Two kinds of block lose more:
one in which an input's weights are far larger than the others' (3e-2 if ten times as large), and
one with over 20 equally large inputs, which raise the mean until none of them is an outlier.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.tiles import GROUPS, TILE, TILE_BYTES, emit_decode_groups, first_output
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper
from sparsecal._jit.vectors import F32, I8, I16, I32, I64, Vectors, as_intrinsic

# A panel covers this many inputs, and so this many pairs of inputs. It then takes 64 KiB.
DEPTH = 256
PAIRS = DEPTH // 2
# The microkernel uses each weight that it loads for this many tokens. It computes as many outputs
# (columns) at a time as let the sums fill three quarters of the registers.
TOKENS = 6
COLUMNS_BY_LANES = {8: 16, 16: 64}
# This is the value for this CPU. The GEMM never runs on a CPU that falls back to the default.
COLUMNS = COLUMNS_BY_LANES.get(simd.REGISTER_LANES, 16)
# Values are scaled to at most this, which leaves room for rounding errors within int16.
INT16_LIMIT = 32700.0
# At 8 bits, values are scaled to at most `INT8_LIMIT`. The instruction needs one unsigned operand,
# so every weight is stored `INT8_OFFSET` too high. A token's inputs then fill only half of their
# `PAIRS` entries, and the entry `INT8_CORRECTION` holds the sum that cancels the offset.
INT8_LIMIT, INT8_OFFSET, INT8_CORRECTION = 127, 128, PAIRS // 2

# This is the least L2 norm of an output's weights. The square of a much smaller one is subnormal.
_MIN_NORM = 1e-15
# While float weights are copied into a panel, prefetching runs this many stored rows ahead.
_PREFETCH_ROWS = 8


def emit_panel(
    builder: ir.IRBuilder,
    panel: ir.Value,
    scales: ir.Value,
    tile: ir.Value,
    stride: ir.Value,
    count: ir.Value,
    to_residual: ir.Value,
    has_zero_points: ir.Value,
    *,
    bits: int,
    lanes: int,
) -> None:
    """Emit code that unpacks one tile of several inputs into a panel, with residual rows added in.

    Args:
        builder: The LLVM builder to append to.
        panel: Points to the panel to fill, int32 [TILE / columns, PAIRS, columns]. Each int32
            holds one output's int16 weights for a pair of inputs.
        scales: Points to fp32 [TILE], which receives the scale that turns each output's integers
            back into weights. The matrix's output scales are not part of it.
        tile: Points to the tile in the first input's base row.
        stride: The distance in bytes from one row to the next.
        count: The number of inputs, at most `DEPTH`.
        to_residual: Points to int64 [count], the distance in bytes from each input's base row to
            its residual row, or 0 if the input has none.
        has_zero_points: 1 if the group words hold zero points, and 0 if the matrix is symmetric.
        bits: The size of one quantized value.
        lanes: The number of 32-bit values in one register.
    """
    vectors, columns = Vectors(builder, lanes), COLUMNS_BY_LANES[lanes]
    words, floats = vectors.words, ir.VectorType(F32, 2 * GROUPS)
    pairs, last = builder.lshr(builder.add(count, I64(1)), I64(1)), builder.sub(count, I64(1))
    # A tile of zeros, whose weights are zero too, stands in for a missing residual row.
    zeros = ir.ArrayType(tile.type.pointee, TILE_BYTES[bits])(None)
    no_tile = builder.bitcast(cgutils.alloca_once_value(builder, zeros), tile.type)

    def for_each_pair(emit: Callable[[ir.Value, list[ir.Value], bool], None]) -> None:
        """Emit a loop over the pairs of inputs, whose body is `emit(pair, two tiles, is_residual)`.

        The body runs for a pair's base rows, and again for its residual rows if it has any.
        """
        with cgutils.for_range(builder, pairs) as loop:
            even = builder.add(loop.index, loop.index)
            # A last input with no neighbour is paired with itself. The copy is multiplied by zero.
            odd = builder.add(even, builder.zext(builder.icmp_signed("<", even, last), I64))
            base_tiles = [builder.gep(tile, [builder.mul(row, stride)]) for row in (even, odd)]
            emit(loop.index, base_tiles, False)
            offsets = [builder.load(builder.gep(to_residual, [row])) for row in (even, odd)]
            with builder.if_then(cgutils.is_true(builder, builder.or_(*offsets))):
                residual_tiles = [
                    builder.select(cgutils.is_true(builder, gap), builder.gep(base, [gap]), no_tile)
                    for base, gap in zip(base_tiles, offsets, strict=True)
                ]
                emit(loop.index, residual_tiles, True)

    def load_groups(tiles: list[ir.Value]) -> tuple[ir.Value, ir.Value]:
        """Return the group scales and the offsets of two tiles, each as a flat fp32 [GROUPS, 2].

        With `middle = 2**(bits - 1)`, a weight is `(value - middle) * scale + middle * offset`.
        """
        even, odd = (vectors.load(pointer, TILE * bits // 8, I16, GROUPS) for pointer in tiles)
        paired = vectors.shuffle(even, [i // 2 + i % 2 * GROUPS for i in range(2 * GROUPS)], odd)
        scale, zero_point = emit_decode_groups(builder, paired, has_zero_points, bits)
        distance = vectors.multiply_add(zero_point, floats(-(0.5 ** (bits - 1))), floats(1))
        return scale, builder.fmul(distance, scale)

    # No weight is larger in magnitude than `middle * (|scale| + |offset|)`, so the group words
    # alone bound the L2 norm of each output's weights. A first loop adds up those squares.
    squares = cgutils.alloca_once_value(builder, floats(_MIN_NORM**2))
    base_scale = cgutils.alloca_once(builder, floats)

    def add_squares(_: ir.Value, tiles: list[ir.Value], is_residual: bool) -> None:
        sizes = (vectors.call("llvm.fabs.v8f32", floats, term) for term in load_groups(tiles))
        scale = other = builder.fadd(*sizes)
        if is_residual:
            # A residual row's scale b raises the square from a * a to (a + b)**2, by b * (2a + b).
            other = vectors.multiply_add(builder.load(base_scale), floats(2), scale)
        builder.store(vectors.multiply_add(scale, other, builder.load(squares)), squares)
        builder.store(scale, base_scale)

    for_each_pair(add_squares)
    # The sums of the even and the odd inputs lie in neighbouring lanes, and are added together.
    total = builder.load(squares)
    total = builder.fadd(total, vectors.shuffle(total, [lane ^ 1 for lane in range(2 * GROUPS)]))
    norm = vectors.call("llvm.sqrt.v8f32", floats, total)
    by_group = builder.fmul(norm, floats(2 ** (bits - 1) / INT16_LIMIT))
    by_output = vectors.shuffle(by_group, list(range(0, 2 * GROUPS, 2)) * (TILE // GROUPS))
    vectors.store(scales, 0, by_output)
    gain = builder.fdiv(floats(INT16_LIMIT), norm)

    def as_words(terms: ir.Value) -> ir.Value:
        """Scale one result of `load_groups` by the gain, and fill a register with it as int16."""
        rounded = builder.trunc(vectors.round_product(terms, gain), ir.VectorType(I16, 2 * GROUPS))
        return vectors.view(vectors.repeat(vectors.view(rounded, I32)), I16)

    def unpack(tiles: list[ir.Value]) -> dict[int, ir.Value]:
        """Return the int16 weights of two tiles as registers, keyed by each one's first output."""
        factors, offsets = map(as_words, load_groups(tiles))
        registers = {}
        # Flipping the top bit of a field subtracts `middle` from it, and leaves a signed value.
        top_bits = words(sum(1 << bit for bit in range(bits - 1, 16, bits)) - 2**16)
        for offset in range(0, TILE * bits // 8, 4 * lanes):
            loaded = (vectors.load(pointer, offset, I16, words.count) for pointer in tiles)
            even, odd = (builder.xor(packed, top_bits) for packed in loaded)
            for half in (0, 1):
                paired = vectors.interleave(even, odd, half)
                for field in range(16 // bits):
                    # The field is moved to the top of its word, and the bits below it are cleared.
                    values = builder.shl(paired, words(16 - bits - field * bits))
                    values = builder.and_(values, words(-(1 << (16 - bits))))
                    first = first_output(bits, offset, half, field)
                    registers[first] = builder.add(vectors.multiply_high(values, factors), offsets)
        return registers

    def store_weights(pair: ir.Value, tiles: list[ir.Value], is_residual: bool) -> None:
        target = builder.gep(panel, [builder.mul(pair, I64(columns))])
        for first, weights in unpack(tiles).items():
            offset = first // columns * PAIRS * columns + first % columns
            if is_residual:
                weights = builder.add(weights, vectors.load(target, offset, I16, words.count))
            vectors.store(target, offset, weights)

    for_each_pair(store_weights)


def emit_narrow(
    builder: ir.IRBuilder, panel: ir.Value, scales: ir.Value, pairs: ir.Value, *, lanes: int
) -> None:
    """Emit code that rounds a few columns of a panel to 8 bits, in place.

    Args:
        builder: The LLVM builder to append to.
        panel: Points to these columns of the panel, int32 [PAIRS, columns]. Afterwards each int32
            of its first half holds one output's weights for four inputs.
        scales: Points to the panel's scales for these columns, fp32 [columns], which are updated.
        pairs: The number of pairs of inputs that the panel has.
        lanes: The number of 32-bit values in one register, which decides the number of columns.
    """
    vectors, columns = Vectors(builder, lanes), COLUMNS_BY_LANES[lanes]
    words, floats, firsts = vectors.words, vectors.floats, range(0, columns, lanes)

    def load_pair(pair: ir.Value, first: int) -> ir.Value:
        start = builder.gep(panel, [builder.mul(pair, I64(columns))])
        return vectors.load(start, first, I16, words.count)

    # Find each output's largest magnitude. Starting above the limit keeps every gain below 1.
    peaks = {first: cgutils.alloca_once_value(builder, words(INT8_LIMIT + 1)) for first in firsts}
    with cgutils.for_range(builder, pairs) as loop:
        for first, peak in peaks.items():
            weights = load_pair(loop.index, first)
            magnitudes = vectors.maximum(weights, builder.neg(weights))
            builder.store(vectors.maximum(builder.load(peak), magnitudes), peak)
    # A gain counts in units of 2**-15, as `multiply_high` takes it, and fills both words of a lane.
    gains = {}
    for first, peak in peaks.items():
        by_word = builder.load(peak)
        swapped = vectors.shuffle(by_word, [word ^ 1 for word in range(words.count)])
        both = vectors.view(vectors.maximum(by_word, swapped), I32)
        largest = builder.sitofp(builder.lshr(both, vectors.integers(16)), floats)
        gain = builder.fptosi(builder.fdiv(floats(INT8_LIMIT << 15), largest), vectors.integers)
        step = builder.fdiv(floats(1 << 15), builder.sitofp(gain, floats))
        vectors.store(scales, first, builder.fmul(vectors.load(scales, first, F32, lanes), step))
        gains[first] = vectors.view(builder.mul(gain, vectors.integers(0x10001)), I16)
    # Each lane takes the low bytes of its two words in one pair, and then those in the next pair.
    size = 4 * lanes
    order = [lane + byte for lane in range(0, size, 4) for byte in (0, 2, size, size + 2)]
    with cgutils.for_range(builder, builder.lshr(builder.add(pairs, I64(1)), I64(1))) as loop:
        target = builder.gep(panel, [builder.mul(loop.index, I64(columns))])
        even = builder.add(loop.index, loop.index)
        for first, gain in gains.items():
            loaded = load_pair(even, first), load_pair(builder.add(even, I64(1)), first)
            low, high = (vectors.view(vectors.multiply_high(pair, gain), I8) for pair in loaded)
            quads = vectors.shuffle(low, order, high)
            vectors.store(target, first, builder.xor(quads, quads.type(-INT8_OFFSET)))


def emit_microkernel(
    builder: ir.IRBuilder,
    sums: ir.Value,
    stride: ir.Value,
    panel: ir.Value,
    scales: ir.Value,
    x: ir.Value,
    x_scales: ir.Value,
    pairs: ir.Value,
    *,
    tokens: int,
    lanes: int,
    vnni: bool,
    bits: int = 16,
) -> None:
    """Emit code that multiplies a few tokens by a few columns of a panel, and adds the result.

    Args:
        builder: The LLVM builder to append to.
        sums: Points to the sums to add to, fp32 [tokens, columns].
        stride: The number of elements from one token's sums to the next token's.
        panel: Points to these columns of the panel, int32 [PAIRS, columns].
        scales: Points to the panel's scales for these columns, fp32 [columns].
        x: Points to the inputs, int32 [tokens, PAIRS]. An entry has two int16 or four int8.
        x_scales: Points to the tokens' scales, fp32 [tokens].
        pairs: The number of pairs of inputs to use, or at 8 bits the number of fours.
        tokens: The number of tokens.
        lanes: The number of 32-bit values in one register, which decides the number of columns.
        vnni: Whether the CPU has VNNI instructions.
        bits: The size of the weights and the inputs. 8 needs VNNI, and a narrowed panel.
    """
    vectors, columns = Vectors(builder, lanes), COLUMNS_BY_LANES[lanes]
    add = vectors.add_quads if bits == 8 else partial(vectors.add_pairs, vnni=vnni)

    def initial_sums(token: int) -> ir.Value:
        if bits == 8:
            return vectors.repeat(vectors.load(x, token * PAIRS + INT8_CORRECTION, I32, 1))
        return vectors.integers(None)

    totals = {
        (token, first): cgutils.alloca_once_value(builder, initial_sums(token))
        for token in range(tokens)
        for first in range(0, columns, lanes)
    }
    with cgutils.for_range(builder, pairs) as loop:
        pair_weights = builder.gep(panel, [builder.mul(loop.index, I64(columns))])
        pair_x = builder.gep(x, [loop.index])
        # LLVM merges the repeated loads, so each operand is loaded only once.
        for (token, first), total in totals.items():
            weights = vectors.load(pair_weights, first, I16, 2 * lanes)
            inputs = vectors.view(vectors.repeat(vectors.load(pair_x, token * PAIRS, I32, 1)), I16)
            builder.store(add(builder.load(total), weights, inputs), total)
    for (token, first), total in totals.items():
        weight_scale = vectors.load(scales, first, F32, lanes)
        scale = builder.fmul(weight_scale, vectors.repeat(vectors.load(x_scales, token, F32, 1)))
        token_sums = builder.gep(sums, [builder.mul(stride, I64(token))])
        vectors.accumulate(token_sums, first, builder.load(total), scale)


_for_this_cpu = partial(as_intrinsic, lanes=simd.REGISTER_LANES)
unpack_int4, unpack_int8 = _for_this_cpu(emit_panel, bits=4), _for_this_cpu(emit_panel, bits=8)
add_six_tokens = _for_this_cpu(emit_microkernel, tokens=TOKENS, vnni=simd.HAS_VNNI)
add_two_tokens = _for_this_cpu(emit_microkernel, tokens=2, vnni=simd.HAS_VNNI)
add_one_token = _for_this_cpu(emit_microkernel, tokens=1, vnni=simd.HAS_VNNI)
# Without VNNI these are never called, but must compile all the same, so they keep 16 bits there.
narrow_panel = _for_this_cpu(emit_narrow)
_with_int8 = partial(_for_this_cpu, vnni=simd.HAS_VNNI, bits=8 if simd.HAS_VNNI else 16)
add_six_int8_tokens = _with_int8(emit_microkernel, tokens=TOKENS)
add_two_int8_tokens = _with_int8(emit_microkernel, tokens=2)


@helper(inline="always")
def _read_pair(weights: np.ndarray, index: int, to_next: int) -> np.int32:
    """Return the 16-bit elements at `index` and `index + to_next`, packed into one int32."""
    # An unsigned index spares numba's check for negative ones, here and in `_gather`.
    low, high = np.uint16(weights[np.uint64(index)]), np.uint16(weights[np.uint64(index + to_next)])
    return np.int32(np.uint32(low) | np.uint32(high) << np.uint32(16))


@helper
def _gather(
    panel: np.ndarray,
    weights: np.ndarray,
    start: int,
    shape: tuple[int, int],
    strides: tuple[int, int],
) -> None:
    """Copy 16-bit floats into a panel's layout, reading them in the order in which they are stored.

    The arguments are those of `panel_from_floats`. An odd last input is paired with itself.
    """
    (count, outputs), (input_stride, output_stride) = shape, strides
    if outputs % COLUMNS:
        panel.fill(0)
    # This loop runs only for output-major weights.
    for output in range(outputs if input_stride == 1 else 0):
        source = start + output * output_stride
        target = output // COLUMNS * PAIRS * COLUMNS + output % COLUMNS
        for i in range(0, count, simd.LANES):
            simd.prefetch(weights, source + _PREFETCH_ROWS * output_stride + i)
        for pair in range(count // 2):
            panel[np.uint64(target + pair * COLUMNS)] = _read_pair(weights, source + 2 * pair, 1)
        if count % 2:
            panel[target + count // 2 * COLUMNS] = _read_pair(weights, source + count - 1, 0)
    # This loop runs only for input-major weights.
    for row in range(0, 0 if input_stride == 1 else count, 2):
        source, to_next = start + row * input_stride, input_stride if row + 1 < count else 0
        for i in range(0, outputs, simd.LANES):
            simd.prefetch(weights, source + _PREFETCH_ROWS * input_stride + i)
            simd.prefetch(weights, source + (_PREFETCH_ROWS + 1) * input_stride + i)
        for first in range(0, outputs, COLUMNS):
            target = first * PAIRS + row // 2 * COLUMNS
            for i in range(min(COLUMNS, outputs - first)):
                panel[np.uint64(target + i)] = _read_pair(weights, source + first + i, to_next)


@helper(error_model="numpy", fastmath={"contract"})
def panel_from_floats(
    panel: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
    start: int,
    shape: tuple[int, int],
    strides: tuple[int, int],
) -> None:
    """Quantize a block of 16-bit float weights into a panel.

    Args:
        panel: The panel to fill, as in `emit_panel`.
        scales: Receives the panel's scale for each output, as in `emit_panel`.
        weights: The whole matrix, as a flat array.
        start: The flat index of the block's first weight.
        shape: The block's numbers of inputs and outputs.
        strides: The distance in elements to the next input's weight, and to the next output's.
    """
    _gather(panel, weights, start, shape, strides)
    (count, outputs), words = shape, panel.view(weights.dtype)
    # `scratch` has two entries per column, one for the even inputs and one for the odd. They first
    # hold sums of squares, and then the gain that scales the column's norm to `INT16_LIMIT`.
    scratch, pairs = np.empty(2 * COLUMNS, np.float32), -(-count // 2)
    for first in range(0, outputs, COLUMNS):
        start = first * DEPTH
        for part in range(0, 2 * COLUMNS, simd.LANES):
            total = simd.zeros()
            for pair in range(pairs):
                total = simd.add_squares(simd.load(words, start + pair * 2 * COLUMNS + part), total)
            simd.store(scratch, part, total)
        for i in range(COLUMNS):
            norm = np.sqrt(scratch[2 * i] + scratch[2 * i + 1] + np.float32(_MIN_NORM**2))
            scales[first + i] = norm / np.float32(INT16_LIMIT)
            scratch[2 * i] = scratch[2 * i + 1] = np.float32(INT16_LIMIT) / norm
        for part in range(0, 2 * COLUMNS, simd.LANES):
            gains = simd.load(scratch, part)
            for pair in range(pairs):
                index = start + pair * 2 * COLUMNS + part
                simd.store_rounded(words, index, simd.load(words, index), gains)
