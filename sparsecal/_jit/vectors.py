"""Tools for emitting vector instructions by hand, where LLVM would not find the fastest ones.

An emitter is a Python function that appends LLVM instructions to a builder. It runs while a kernel
is being compiled, so its Python loops are unrolled in the machine code. A word is 16 bits here.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
# Adding this to a small fp32 value leaves the value's nearest integer in the sum's low bits.
ROUNDING_BIAS = 1.5 * 2**23

# These are LLVM's names for two x86 instructions, by the number of lanes in a register.
_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PMULHRSW = {8: "llvm.x86.avx2.pmul.hr.sw", 16: "llvm.x86.avx512.pmul.hr.sw.512"}


class Vectors:
    """A wrapper around an LLVM builder that emits vector instructions for one register size.

    Every `offset` counts elements of the type that its `pointer` points to.

    Attributes:
        lanes: The number of 32-bit values in one register.
        is_x86: Whether x86's instructions for registers of this size may be used.
        words: The LLVM type of a register of int16. Calling a type makes a constant of that type:
            `words(3)` has 3 in every element, and `words(None)` is all zeros.
        integers: The LLVM type of a register of int32.
        floats: The LLVM type of a register of fp32.
    """

    def __init__(self, builder: ir.IRBuilder, lanes: int, is_x86: bool = True) -> None:
        self.builder, self.lanes, self.is_x86 = builder, lanes, is_x86 and lanes in _PMADDWD
        self.words = ir.VectorType(I16, 2 * lanes)
        self.integers, self.floats = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)

    def _address(self, pointer: ir.Value, offset: int, pointee: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(pointer, [I64(offset)]), pointee.as_pointer())

    def load(self, pointer: ir.Value, offset: int, element: ir.Type, count: int) -> ir.Value:
        """Load a vector of `count` values of type `element`, which need not be aligned."""
        source = self._address(pointer, offset, ir.VectorType(element, count))
        return self.builder.load(source, align=1)

    def store(self, pointer: ir.Value, offset: int, vector: ir.Value) -> None:
        """Store a vector at an address that need not be aligned."""
        self.builder.store(vector, self._address(pointer, offset, vector.type), align=1)

    def accumulate(self, pointer: ir.Value, offset: int, values: ir.Value, scale: ir.Value) -> None:
        """Add the int32 `values`, times the fp32 vector `scale`, to fp32 sums in memory."""
        sums = self.load(pointer, offset, F32, self.lanes)
        as_floats = self.builder.sitofp(values, self.floats)
        self.store(pointer, offset, self.multiply_add(as_floats, scale, sums))

    def view(self, vector: ir.Value, element: ir.Type) -> ir.Value:
        """Reinterpret a vector's bits as elements of another type, like `Tensor.view(dtype)`."""
        # The only type here that has no `width` is fp32.
        old_bits, new_bits = (getattr(t, "width", 32) for t in (vector.type.element, element))
        count = vector.type.count * old_bits // new_bits
        return self.builder.bitcast(vector, ir.VectorType(element, count))

    def shuffle(self, first: ir.Value, indices: list[int], second: ir.Value = None) -> ir.Value:
        """Select elements by index from `first`, or from `first` and `second` concatenated."""
        mask = ir.VectorType(I32, len(indices))(indices)
        return self.builder.shuffle_vector(first, first if second is None else second, mask)

    def interleave(self, low: ir.Value, high: ir.Value, half: int) -> ir.Value:
        """Pair up words of two vectors, as x86's `punpcklwd` and `punpckhwd` do.

        Of every eight words, `half` 0 takes the first four and `half` 1 takes the last four.
        """
        count = low.type.count
        taken = (word for word in range(count) if word % 8 // 4 == half)
        return self.shuffle(low, [index for word in taken for index in (word, count + word)], high)

    def repeat(self, vector: ir.Value) -> ir.Value:
        """Fill a register by repeating a short vector of 32-bit values."""
        return self.shuffle(vector, [lane % vector.type.count for lane in range(self.lanes)])

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        """Fill a register with one value."""
        zeros = ir.VectorType(scalar.type, self.lanes)(None)
        return self.shuffle(self.builder.insert_element(zeros, scalar, I32(0)), [0] * self.lanes)

    def prefetch(self, pointer: ir.Value, offset: int, cache_level: int = 1) -> None:
        """Start fetching one cache line into the L1 or the L2 cache."""
        # The flags say that this is a read, how near to the core to keep it, and that it is data.
        # The non-temporal hint, for data that is used only once, would halve the speed of a Xeon.
        flags = I32(0), I32(4 - cache_level), I32(1)
        address = self._address(pointer, offset, cgutils.int8_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, *flags)

    def keep_in_memory(self, pointer: ir.Value) -> None:
        """Make later code reload what was stored at a pointer. This costs no instruction itself."""
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type])
        self.builder.asm(function_type, "", "r,~{memory}", [pointer], side_effect=True)

    def maximum(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Return the elementwise maximum of two vectors of signed integers."""
        return self.builder.select(self.builder.icmp_signed(">", left, right), left, right)

    def multiply_add(self, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        """Return `left * right + total` for floats, fused where the CPU can."""
        product = self.builder.fmul(left, right, flags=["contract"])
        return self.builder.fadd(product, total, flags=["contract"])

    def round_product(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Round `left * right` to integers. Each int32 result is too high by a constant.

        The constant is the bit pattern of `ROUNDING_BIAS`. Its low word is zero, so the low word of
        each result is the rounded product as int16.
        """
        return self.view(self.multiply_add(left, right, left.type(ROUNDING_BIAS)), I32)

    def call(self, name: str, return_type: ir.Type, *args: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic or an external function by name."""
        function_type = ir.FunctionType(return_type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, args)

    def add_pairs(self, total: ir.Value, left: ir.Value, right: ir.Value, vnni: bool) -> ir.Value:
        """Return `total[i] + left[2i] * right[2i] + left[2i + 1] * right[2i + 1]` for each lane i.

        `left` and `right` hold words, and `total` holds int32.
        """
        builder = self.builder
        if vnni:
            # This is the saturating form, since LLVM would split the plain one in two again.
            name = f"llvm.x86.avx512.vpdpwssds.{32 * self.lanes}"
            left, right = self.view(left, I32), self.view(right, I32)
            return self.call(name, self.integers, total, left, right)
        if self.is_x86:
            return builder.add(total, self.call(_PMADDWD[self.lanes], self.integers, left, right))
        wide = ir.VectorType(I32, left.type.count)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        even, odd = (self.shuffle(products, [*range(first, wide.count, 2)]) for first in (0, 1))
        return builder.add(total, builder.add(even, odd))

    def add_quads(self, total: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
        """Add the four products of each lane's bytes to the int32 `total`. This needs VNNI."""
        name, operands = f"llvm.x86.avx512.vpdpbusds.{32 * self.lanes}", (unsigned, signed)
        return self.call(name, self.integers, total, *(self.view(v, I32) for v in operands))

    def add_half(self, total: ir.Value, left: ir.Value, right: ir.Value, half: int) -> ir.Value:
        """Return `total + left * right` in int32, for the first (0) or last (1) half of words."""
        builder, indices = self.builder, list(range(half * self.lanes, (half + 1) * self.lanes))
        halves = (self.shuffle(words, indices) for words in (left, right))
        return builder.add(total, builder.mul(*(builder.sext(h, self.integers) for h in halves)))

    def multiply_high(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Return `round(left * right / 2**15)` for words. Only x86 has this instruction."""
        return self.call(_PMULHRSW[self.lanes], self.words, left, right)


def as_intrinsic(emit: Callable[..., None], **options: Any) -> Any:
    """Wrap an emitter so that compiled code can call it.

    Args:
        emit: The emitter, which is called as `emit(builder, *arguments, **options)`.
        **options: Python values that are fixed at compile time, such as the number of bits.

    Returns:
        An intrinsic that takes all the arguments as one tuple. Each argument is an integer, or an
        `(array, flat index)` pair, which the emitter receives as a pointer to that element.
    """

    @intrinsic
    def call(_: Any, arguments: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            def lower(numba_type: Any, value: ir.Value) -> ir.Value:
                if isinstance(numba_type, types.Integer):
                    return value
                array, index = cgutils.unpack_tuple(builder, value)
                data = context.make_array(numba_type[0])(context, builder, array).data
                return builder.gep(data, [index])

            emit(builder, *map(lower, arguments, cgutils.unpack_tuple(builder, args[0])), **options)

        return types.none(arguments), codegen

    return call
