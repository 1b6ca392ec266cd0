"""The layout of packed (quantized) weights, and the kernels that dequantize them.

A packed matrix is uint8 [rows, tiles * bytes per tile]. Each input has its own row, so skipping a
masked input skips its group scales along with its weights. Any residual rows follow all the base
rows, and a weight is the sum of its base row's and its residual row's.

A tile is the part of a row that serves 128 outputs. It holds their quantized values, followed by
four 16-bit group words, one for each group of 32 outputs. Each output also has a bf16 output scale,
which all rows have in common and which is stored separately. For output `o` of a tile,

    weight = (quantized_value[o] - zero_point[o % 4]) * group_scale[o % 4] * output_scale[o]

A group word gives its group's scale and zero point, in one of two ways:

- In a symmetric matrix the word is the scale as bf16, and the zero point is 8 (int4) or 128 (int8).
- In a matrix with zero points, the word is the scale as an unsigned float with 5 bits of exponent
  and 11 of mantissa. Its lowest 6 bits are also the zero point, in quarters.

A matrix with zero points has negative output scales, and a symmetric one has positive ones. So the
tensors themselves say how to read them, in whatever checkpoint or state dict they travel.

A quantized value is unsigned, and lies in a bit field of a 16-bit word. `FIELD_POSITIONS` says
which field. The order is the one in which the vector instructions leave their sums, whether a
register has 4, 8 or 16 lanes. A group is every fourth output, so that one vector of group scales
applies to every vector of a tile.
"""

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sparsecal._engine.decoder import Array
from sparsecal._jit import simd
from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.threads import parallel_for
from sparsecal._jit.vectors import F32, I16, I32, I64, Vectors, as_intrinsic
from sparsecal._schemes import Scheme

# These are the outputs and the groups in one tile, and its size at 4 and at 8 bits. They are part
# of the export format.
TILE = 128
GROUPS = 4
TILE_BYTES = {bits: TILE * bits // 8 + 2 * GROUPS for bits in (4, 8)}
# With zero points, a group's scale has the fp32 bits `(SCALE_PREFIX | word) << SCALE_SHIFT`, which
# gives a range from 2**-31 to 2. Its zero point is `(word & ZERO_POINT_MASK) / 4`.
SCALE_PREFIX, SCALE_SHIFT, ZERO_POINT_MASK = 3 << 16, 12, 63


def _field_positions(bits: int) -> np.ndarray:
    """Return [TILE, 2]: for each output, its word's index in the tile and its field's shift."""
    register, lane = np.divmod(np.arange(TILE), 16)
    half, field = np.divmod(register, 16 // bits)
    word = half // 2 * 32 + lane // 4 * 8 + half % 2 * 4 + lane % 4
    return np.stack([word, field * bits], axis=1)


# Entry `[bits // 8, output]` is the (word, shift) at which an output's value lies in its tile.
FIELD_POSITIONS = np.stack([_field_positions(4), _field_positions(8)])


def first_output(bits: int, offset: int, half: int, field: int) -> int:
    """Return the first of the consecutive outputs whose values a kernel extracts together.

    Args:
        bits: The size of one quantized value.
        offset: The byte of the tile from which a register of words was loaded.
        half: Which half of those words was taken, as in `Vectors.interleave`.
        field: Which bit field of each word was taken, counting from the lowest.
    """
    position = [offset // 2 + 4 * half, field * bits]
    return FIELD_POSITIONS[bits // 8].tolist().index(position)


# These are the dtype carriers for packed rows, for output scales and for lists of input indices.
BYTES, BF16, INDICES = np.empty(0, np.uint8), simd.FORMATS["bfloat16"], np.empty(0, np.uint32)


def tile_count(outputs: int) -> int:
    """Return the number of tiles in a row that has this many outputs. The last tile is padded."""
    return -(-outputs // TILE)


def infer_bits(rows: Array, outputs: int) -> int:
    """Infer the size of a packed matrix's quantized values from the length of its rows.

    Args:
        rows: The packed rows, uint8 [rows, bytes].
        outputs: The matrix's number of outputs.

    Returns:
        4 or 8.
    """
    return 4 if rows.shape[1] == tile_count(outputs) * TILE_BYTES[4] else 8


def packed_row_bytes(outputs: int, scheme: Scheme) -> int:
    """Return the size in bytes of one packed row with this many outputs, under a scheme."""
    return tile_count(outputs) * TILE_BYTES[scheme.bits]


def packed_shape(
    inputs: int, outputs: int, scheme: Scheme, residual_inputs: Array | None
) -> tuple[int, int]:
    """Return the shape of a matrix once it is packed.

    Args:
        inputs: The number of input channels.
        outputs: The number of output channels.
        scheme: The quantization scheme.
        residual_inputs: The inputs [..., count] that have a residual row, or None if the scheme
            gives one to all inputs or to none.

    Returns:
        The number of base and residual rows, and the number of bytes in each.
    """
    if residual_inputs is None:
        return inputs + int(inputs * scheme.residual_fraction), packed_row_bytes(outputs, scheme)
    return inputs + residual_inputs.shape[-1], packed_row_bytes(outputs, scheme)


@helper(inline="always")
def row_bytes(outputs: int, bits: int) -> int:
    """Return the size in bytes of one packed row with this many outputs, in compiled code."""
    return -(-outputs // TILE) * (TILE * bits // 8 + 2 * GROUPS)


@helper(inline="always")
def decode_group(word: int, bits: int, has_zero_points: int) -> tuple[np.float32, np.float32]:
    """Return the scale and the zero point that a group word holds."""
    # A shift of 16 drops the prefix, and so reads the word as bf16.
    shift = SCALE_SHIFT if has_zero_points else 16
    quarters = word & ZERO_POINT_MASK if has_zero_points else 2 << bits
    scale = np.uint32((SCALE_PREFIX | word) << shift).view(np.float32)
    return scale, np.float32(np.int32(quarters)) * np.float32(0.25)


def _spread(builder: ir.IRBuilder, number: ir.Value, like: ir.Value) -> ir.Value:
    """Return a vector of the integer vector `like`'s type that is filled with an int64 number."""
    element = builder.trunc(number, like.type.element)
    return Vectors(builder, like.type.count).broadcast(element)


def emit_group_scales(
    builder: ir.IRBuilder, prefixed_words: ir.Value, has_zero_points: ir.Value
) -> ir.Value:
    """Emit code that returns the fp32 scales of group words, given as int32 with `SCALE_PREFIX`."""
    shift = builder.select(cgutils.is_true(builder, has_zero_points), I64(SCALE_SHIFT), I64(16))
    scale_bits = builder.shl(prefixed_words, _spread(builder, shift, prefixed_words))
    return builder.bitcast(scale_bits, ir.VectorType(F32, scale_bits.type.count))


def emit_zero_points(
    builder: ir.IRBuilder, words: ir.Value, has_zero_points: ir.Value, bits: int
) -> ir.Value:
    """Emit code that returns the zero points of group words, as whole numbers of quarters."""
    is_stored = cgutils.is_true(builder, has_zero_points)
    mask = _spread(builder, builder.select(is_stored, I64(ZERO_POINT_MASK), I64(0)), words)
    middle = _spread(builder, builder.select(is_stored, I64(0), I64(2 << bits)), words)
    return builder.or_(builder.and_(words, mask), middle)


def emit_decode_groups(
    builder: ir.IRBuilder, words: ir.Value, has_zero_points: ir.Value, bits: int
) -> tuple[ir.Value, ir.Value]:
    """Emit code that does what `decode_group` does, for a vector of 16-bit group words."""
    wide = builder.zext(words, ir.VectorType(I32, words.type.count))
    scales = emit_group_scales(builder, builder.or_(wide, wide.type(SCALE_PREFIX)), has_zero_points)
    quarters = builder.sitofp(emit_zero_points(builder, wide, has_zero_points, bits), scales.type)
    return scales, builder.fmul(quarters, scales.type(0.25))


@helper(inline="always")
def read_weight(
    rows: np.ndarray, row: int, output: int, bits: int, has_zero_points: int
) -> np.float32:
    """Dequantize one weight. The output scale is not applied."""
    value_bytes, column = TILE * bits // 8, output % TILE
    byte = row_bytes(output - column, bits)
    word, shift = FIELD_POSITIONS[bits // 8, column]
    value = (rows[row, byte + 2 * word + shift // 8] >> shift % 8) & ((1 << bits) - 1)
    byte += value_bytes + column % GROUPS * 2
    group_word = np.int64(rows[row, byte]) | np.int64(rows[row, byte + 1]) << 8
    scale, zero_point = decode_group(group_word, bits, has_zero_points)
    return (np.float32(value) - zero_point) * scale


def _emit_dequantize(
    builder: ir.IRBuilder,
    out: ir.Value,
    tile: ir.Value,
    scales: ir.Value,
    has_zero_points: ir.Value,
    *,
    bits: int,
    lanes: int,
) -> None:
    """Emit code that writes a tile's 128 weights to `out` as fp32, given their output `scales`."""
    vectors = Vectors(builder, lanes)
    words, integers, floats = vectors.words, vectors.integers, vectors.floats
    group_words = vectors.load(tile, TILE * bits // 8, I16, GROUPS)
    groups = emit_decode_groups(builder, group_words, has_zero_points, bits)
    group_scales, zero_points = map(vectors.repeat, groups)
    for offset in range(0, TILE * bits // 8, 4 * lanes):
        loaded = vectors.load(tile, offset, I16, words.count)
        for half in (0, 1):
            wide = vectors.view(vectors.interleave(loaded, words(None), half), I32)
            for field in range(16 // bits):
                shifted = builder.lshr(wide, integers(field * bits))
                stored = builder.and_(shifted, integers((1 << bits) - 1))
                values = builder.fsub(builder.sitofp(stored, floats), zero_points)
                first = first_output(bits, offset, half, field)
                scale = vectors.load(scales, first, F32, lanes)
                vectors.store(out, first, builder.fmul(builder.fmul(values, group_scales), scale))


_dequantize_int4 = as_intrinsic(_emit_dequantize, bits=4, lanes=simd.REGISTER_LANES)
_dequantize_int8 = as_intrinsic(_emit_dequantize, bits=8, lanes=simd.REGISTER_LANES)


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
    """Do the work of `unpack_tiles` for a span of the rows."""
    outputs, has_zero_points = out.shape[1], np.int64(np.signbit(scales[0]))
    for row in range(begin, end):
        for first in range(0, outputs, TILE):
            offset = row * rows.shape[1] + row_bytes(first_tile * TILE + first, bits)
            args = (out, row * outputs + first), (rows, offset), (scales, first), has_zero_points
            if bits == 4:
                _dequantize_int4(args)
            else:
                _dequantize_int8(args)


@kernel
def unpack_tiles(
    out: np.ndarray, rows: np.ndarray, scales: np.ndarray, first_tile: int, bits: int
) -> None:
    """Dequantize a range of tiles in every row. Residual rows stay separate from base rows.

    Args:
        out: Receives the weights, as fp32 [rows, tiles * TILE].
        rows: The packed rows, uint8 [rows, bytes].
        scales: The output scales of the requested tiles, fp32 [tiles * TILE].
        first_tile: The index of the first requested tile.
        bits: The size of one quantized value.
    """
    parallel_for(_unpack_rows, len(out), (out, rows, scales, first_tile, bits))
