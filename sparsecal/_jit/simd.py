"""What numba lacks for a product kernel: 16-bit floats, explicit vectors and prefetching.

numba has no half-precision type, so an array of uint16 stands for bf16 and one of int16 for fp16.
Every index is a flat offset into a contiguous array, and none is checked.
"""

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from sparsecal._jit.compiling import pointer as pointer
from sparsecal._jit.vectors import ROUNDER, Vectors

LANES = 32  # a cache line of 16-bit weights; LLVM cuts it into the registers that the CPU has

# An empty array for each dtype that kernels read, which selects the compiled variant.
FORMATS: dict[str, np.ndarray] = {
    "float32": np.empty(0, np.float32),
    "bfloat16": np.empty(0, np.uint16),
}
_features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# How many fp32 values one of this CPU's vector registers holds.
REGISTER_LANES = 16 if "+avx512bw" in _features else 8 if "+avx2" in _features else 4
# Whether one instruction multiplies pairs of 16-bit integers in such a register and adds them up.
HAS_VNNI = ("+avx512vnni" if REGISTER_LANES == 16 else "+avxvnni") in _features.split(",")
# Without F16C, an x86 build would call conversion routines that numba does not link.
if "+f16c" in _features or platform.machine().lower() in ("arm64", "aarch64"):
    FORMATS["float16"] = np.empty(0, np.int16)

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_VECTOR = ir.VectorType(_F32, LANES)


class _Vector(types.Type):
    """`LANES` fp32 values."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _VECTOR)


_vector = _Vector("sparsecal.vector")


def element(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    """The address of `array[index]`, which are the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


def _widen(builder: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    """A stored value, or a vector of them, as fp32."""

    def shaped(kind: ir.Type) -> ir.Type:
        return ir.VectorType(kind, LANES) if isinstance(stored.type, ir.VectorType) else kind

    if dtype == types.uint16:
        bits = builder.shl(builder.zext(stored, shaped(_I32)), shaped(_I32)(16))
        return builder.bitcast(bits, shaped(_F32))
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, shaped(ir.HalfType())), shaped(_F32))
    return stored


def _narrow(builder: ir.IRBuilder, value: ir.Value, dtype: Any) -> ir.Value:
    """An fp32 value as it is stored, rounded to the nearest, ties to even."""
    if dtype == types.uint16:
        bits = builder.bitcast(value, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, _I16(0x7FC0), builder.trunc(rounded, _I16))
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    return value


@intrinsic
def read(_: Any, array: Any, index: Any) -> Any:
    """One element, as fp32."""

    def generate(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        return _widen(builder, builder.load(element(context, builder, *call)), array.dtype)

    return types.float32(array, types.int64), generate


@intrinsic
def write(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Round an fp32 value into one element."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        address = element(context, builder, signature, values)
        builder.store(_narrow(builder, values[2], array.dtype), address)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.float32), generate


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`LANES` elements, as a vector."""

    def generate(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
        first = builder.bitcast(element(context, builder, *call), stored.as_pointer())
        return _widen(builder, builder.load(first, align=1), array.dtype)

    return _vector(array, types.int64), generate


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Put a vector into an fp32 array."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        first = element(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(first, _VECTOR.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, _vector), generate


@intrinsic
def zeros(_: Any) -> Any:
    """A vector of zeros."""
    return _vector(), lambda *_: _VECTOR(None)


@intrinsic
def multiply_add(_: Any, vector: Any, scale: Any, total: Any) -> Any:
    """`vector * scale + total`, fused where the CPU can."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[1], _I32(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))
        product = builder.fmul(values[0], spread, flags=["contract"])
        return builder.fadd(product, values[2], flags=["contract"])

    return _vector(_vector, types.float32, _vector), generate


@intrinsic
def add_squares(_: Any, vector: Any, total: Any) -> Any:
    """`vector * vector + total`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return Vectors(builder, LANES).multiply_add(values[0], values[0], values[1])

    return _vector(_vector, _vector), generate


@intrinsic
def store_rounded(_: Any, array: Any, index: Any, vector: Any, units: Any) -> Any:
    """Put the nearest integers to `vector * units` into an array of 16-bit elements."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        vectors, words = Vectors(builder, LANES), ir.VectorType(_I16, LANES)
        rounded = vectors.view(vectors.multiply_add(values[2], values[3], _VECTOR(ROUNDER)), _I32)
        first = builder.bitcast(element(context, builder, signature, values), words.as_pointer())
        builder.store(builder.trunc(rounded, words), first, align=1)
        return context.get_dummy_value()

    return types.none(array, types.int64, _vector, _vector), generate


@intrinsic
def nonzero_flags(_: Any, array: Any, index: Any) -> Any:
    """A bit for each of eight fp32 values, set unless it is zero."""

    def generate(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        eight = ir.VectorType(_F32, 8)
        first = builder.bitcast(element(context, builder, *call), eight.as_pointer())
        flags = builder.fcmp_unordered("!=", builder.load(first, align=1), eight(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(8)), ir.IntType(64))

    return types.int64(array, types.int64), generate


@intrinsic
def list_flags(_: Any, array: Any, index: Any, first: Any, flags: Any) -> Any:
    """Write `first` plus the place of each set bit to an int32 array, and return their count.

    It always writes eight values, from a table, since a branch would often be mispredicted.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        places = (sorted(range(8), key=lambda at: ~byte >> at & 1) for byte in range(256))
        stored = cgutils.make_bytearray(b"".join(map(bytes, places)))
        table = cgutils.global_constant(builder, builder.module.get_unique_name("places"), stored)
        narrow, wide = ir.VectorType(cgutils.int8_t, 8), ir.VectorType(_I32, 8)
        own = builder.gep(builder.bitcast(table, narrow.as_pointer()), [values[3]])
        start = builder.insert_element(wide(None), builder.trunc(values[2], _I32), _I32(0))
        start = builder.shuffle_vector(start, start, wide(None))
        numbers = builder.add(builder.zext(builder.load(own, align=1), wide), start)
        target = element(context, builder, signature, values)
        builder.store(numbers, builder.bitcast(target, wide.as_pointer()), align=1)
        return builder.ctpop(values[3])

    return types.int64(array, types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `LANES` elements. An index out of range is fine."""

    def generate(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        first = builder.bitcast(element(context, builder, *call), cgutils.voidptr_t)
        for line in range(0, LANES * array.dtype.bitwidth // 8, 64):
            Vectors(builder, REGISTER_LANES).prefetch(first, line)
        return context.get_dummy_value()

    return types.none(array, types.int64), generate
