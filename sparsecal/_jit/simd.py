"""The intrinsics that a matmul kernel needs and numba lacks: 16-bit floats, vectors and prefetch.

numba has no half-precision type, so an array of uint16 stands for bf16, and one of int16 for fp16.
Values are upcast to fp32 when they are read. A vector is `LANES` fp32 values.

Only compiled code can call the intrinsics, and it omits their first parameter, which is numba's
typing context. Every `index` is a flat offset into a contiguous `array`, and is not checked.
"""

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from sparsecal._jit.compiling import pointer as pointer
from sparsecal._jit.vectors import F32, I16, I32, I64, Vectors

# A vector covers one cache line of 16-bit weights. LLVM splits it over the CPU's real registers.
LANES = 32

# This has a dtype carrier for each dtype that kernels can read. A dtype carrier is an empty array,
# always passed as `like`. It tells a kernel the dtype of the data at the addresses that the kernel
# is given, and numba compiles one variant of the kernel for each carrier.
FORMATS: dict[str, np.ndarray] = {
    "float32": np.empty(0, np.float32),
    "bfloat16": np.empty(0, np.uint16),
}
_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# One of this CPU's vector registers holds this many fp32 values.
REGISTER_LANES = 16 if "+avx512bw" in _features else 8 if "+avx2" in _features else 4
# With VNNI, one instruction multiplies pairs of 16-bit integers and accumulates the results.
HAS_VNNI = ("+avx512vnni" if REGISTER_LANES == 16 else "+avxvnni") in _features.split(",")
# From Zen 5 on, the L1 cache of AMD's cores can wait for over a hundred lines at once, where others
# wait for 10 to 24. Only those cores have both of these features.
HAS_DEEP_MISS_QUEUE = "+sse4a" in _features and "+avx512vp2intersect" in _features
# On an x86 CPU without F16C, fp16 code would call conversion routines that numba does not link.
if "+f16c" in _features or platform.machine().lower() in ("arm64", "aarch64"):
    FORMATS["float16"] = np.empty(0, np.int16)

_LLVM_VECTOR = ir.VectorType(F32, LANES)


class _VectorType(types.Type):
    """numba's type for a vector of `LANES` fp32 values."""


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells numba to represent a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


_vector = _VectorType("sparsecal.vector")


def element_pointer(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    """Return a pointer to `array[index]`, for an intrinsic whose first arguments are those two."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [args[1]])


def _upcast(builder: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    """Convert a stored value, or a vector of stored values, to fp32."""

    def shaped(scalar: ir.Type) -> ir.Type:
        return ir.VectorType(scalar, LANES) if isinstance(stored.type, ir.VectorType) else scalar

    if dtype == types.uint16:
        bits = builder.shl(builder.zext(stored, shaped(I32)), shaped(I32)(16))
        return builder.bitcast(bits, shaped(F32))
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, shaped(ir.HalfType())), shaped(F32))
    return stored


def _downcast(builder: ir.IRBuilder, value: ir.Value, dtype: Any) -> ir.Value:
    """Convert an fp32 value to its stored form, rounding to the nearest with ties to even."""
    if dtype == types.uint16:
        bits = builder.bitcast(value, I32)
        is_odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
        rounded = builder.lshr(builder.add(bits, builder.add(is_odd, I32(0x7FFF))), I32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, I16(0x7FC0), builder.trunc(rounded, I16))
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    return value


@intrinsic
def read(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` as fp32."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        source = element_pointer(context, builder, signature, args)
        return _upcast(builder, builder.load(source), array.dtype)

    return types.float32(array, types.int64), codegen


@intrinsic
def write(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store an fp32 value in `array[index]`, rounded to the array's dtype."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        target = element_pointer(context, builder, signature, args)
        builder.store(_downcast(builder, args[2], array.dtype), target)

    return types.none(array, types.int64, types.float32), codegen


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return `array[index : index + LANES]` as a vector."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        source = element_pointer(context, builder, signature, args)
        stored = Vectors(builder, LANES).load(source, 0, context.get_data_type(array.dtype), LANES)
        return _upcast(builder, stored, array.dtype)

    return _vector(array, types.int64), codegen


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store a vector in `array[index : index + LANES]`. The array must be fp32."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        target = element_pointer(context, builder, signature, args)
        Vectors(builder, LANES).store(target, 0, args[2])

    return types.none(array, types.int64, _vector), codegen


@intrinsic
def zeros(_: Any) -> Any:
    """Return a vector of zeros."""
    return _vector(), lambda *_: _LLVM_VECTOR(None)


@intrinsic
def multiply_add(_: Any, vector: Any, scalar: Any, total: Any) -> Any:
    """Return the vector `vector * scalar + total`, as a fused multiply-add where the CPU has it."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        vectors = Vectors(builder, LANES)
        return vectors.multiply_add(args[0], vectors.broadcast(args[1]), args[2])

    return _vector(_vector, types.float32, _vector), codegen


def row_matmul(rows: int) -> Any:
    """Return an intrinsic that multiplies this many fp32 rows by `LANES` columns of a matrix.

    Its arguments are three triples and the length of a row. The triples are of the fp32 result, the
    rows and the matrix, and each is `(array, flat index of the first element, row stride)`. A last
    argument says how many elements ahead of each load from the matrix to prefetch.
    """

    @intrinsic
    def multiply(_: Any, out: Any, left: Any, right: Any, depth: Any, ahead: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            def row_pointer(operand: int, row: ir.Value) -> ir.Value:
                array, start, stride = cgutils.unpack_tuple(builder, args[operand])
                data = context.make_array(signature.args[operand][0])(context, builder, array).data
                return builder.gep(data, [builder.add(start, builder.mul(row, stride))])

            vectors, dtype = Vectors(builder, LANES), right[0].dtype
            sums = [cgutils.alloca_once_value(builder, _LLVM_VECTOR(None)) for _ in range(rows)]
            with cgutils.for_range(builder, args[3]) as loop:
                source = row_pointer(2, loop.index)
                for offset in range(0, LANES, 512 // dtype.bitwidth):
                    vectors.prefetch(builder.gep(source, [args[4]]), offset)
                stored = vectors.load(source, 0, context.get_data_type(dtype), LANES)
                loaded = _upcast(builder, stored, dtype)
                for row, total in enumerate(sums):
                    value = builder.load(builder.gep(row_pointer(1, I64(row)), [loop.index]))
                    product = loaded, vectors.broadcast(value)
                    builder.store(vectors.multiply_add(*product, builder.load(total)), total)
            for row, total in enumerate(sums):
                vectors.store(row_pointer(0, I64(row)), 0, builder.load(total))

        return types.none(out, left, right, types.int64, types.int64), codegen

    return multiply


@intrinsic
def add_squares(_: Any, vector: Any, total: Any) -> Any:
    """Return the vector `vector * vector + total`."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return Vectors(builder, LANES).multiply_add(args[0], args[0], args[1])

    return _vector(_vector, _vector), codegen


@intrinsic
def store_rounded(_: Any, array: Any, index: Any, vector: Any, factors: Any) -> Any:
    """Round the vector `vector * factors` to int16, and store it in an array of 16-bit elements."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        vectors = Vectors(builder, LANES)
        rounded = vectors.round_product(args[2], args[3])
        target = element_pointer(context, builder, signature, args)
        vectors.store(target, 0, builder.trunc(rounded, ir.VectorType(I16, LANES)))

    return types.none(array, types.int64, _vector, _vector), codegen


@intrinsic
def nonzero_flags(_: Any, array: Any, index: Any) -> Any:
    """Return eight flags, of which bit i is set if the fp32 value `array[index + i]` is not 0."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        source = element_pointer(context, builder, signature, args)
        values = Vectors(builder, 8).load(source, 0, F32, 8)
        flags = builder.fcmp_unordered("!=", values, values.type(None))
        return builder.zext(builder.bitcast(flags, cgutils.int8_t), I64)

    return types.int64(array, types.int64), codegen


def _set_bits_first(byte: int) -> bytes:
    """Return the numbers 0 to 7, starting with the positions of the byte's set bits."""
    return bytes(sorted(range(8), key=lambda bit: byte & (1 << bit) == 0))


@intrinsic
def list_flags(_: Any, array: Any, index: Any, first: Any, flags: Any) -> Any:
    """List the positions of the set bits among eight flags.

    This always writes eight values, from a lookup table, since a branch per flag would often be
    mispredicted. The values after the list are meaningless.

    Args:
        array: The int32 array to write to.
        index: Where in the array the list starts.
        first: A number to add to every position.
        flags: The result of `nonzero_flags`.

    Returns:
        The number of set bits.
    """

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        vectors, name = Vectors(builder, 8), builder.module.get_unique_name("set_bits")
        contents = cgutils.make_bytearray(b"".join(map(_set_bits_first, range(256))))
        table = cgutils.global_constant(builder, name, contents)
        entries = builder.bitcast(table, ir.VectorType(cgutils.int8_t, 8).as_pointer())
        entry = builder.gep(entries, [args[3]])
        offset = vectors.broadcast(builder.trunc(args[2], I32))
        positions = builder.add(builder.zext(builder.load(entry, align=1), offset.type), offset)
        vectors.store(element_pointer(context, builder, signature, args), 0, positions)
        return builder.ctpop(args[3])

    return types.int64(array, types.int64, types.int64, types.int64), codegen


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index : index + LANES]` into the cache. The index may be invalid."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        source = element_pointer(context, builder, signature, args)
        first_byte = builder.bitcast(source, cgutils.voidptr_t)
        for offset in range(0, LANES * array.dtype.bitwidth // 8, 64):
            Vectors(builder, REGISTER_LANES).prefetch(first_byte, offset)

    return types.none(array, types.int64), codegen
