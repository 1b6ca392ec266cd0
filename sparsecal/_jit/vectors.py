"""Writing vector instructions by hand, where LLVM would not find the fastest ones by itself."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I16, I32, I64, F32 = *map(ir.IntType, (16, 32, 64)), ir.FloatType()
ROUNDER = 1.5 * 2**23  # adding this leaves a float's nearest integer in its low bits

_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_HIGH_PRODUCTS = {8: "llvm.x86.avx2.pmul.hr.sw", 16: "llvm.x86.avx512.pmul.hr.sw.512"}


class Vectors:
    """Writes LLVM instructions. `lanes` is how many 32-bit values one register holds."""

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.words = ir.VectorType(I16, 2 * lanes)
        self.integers, self.floats = ir.VectorType(I32, lanes), ir.VectorType(F32, lanes)

    def at(self, pointer: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(pointer, [I64(offset)]), kind.as_pointer())

    def load(self, pointer: ir.Value, offset: int, kind: ir.Type, count: int) -> ir.Value:
        return self.builder.load(self.at(pointer, offset, ir.VectorType(kind, count)), align=1)

    def view(self, vector: ir.Value, kind: ir.Type) -> ir.Value:
        """The same bits, as elements of another type."""
        sizes = [getattr(each, "width", 32) for each in (vector.type.element, kind)]
        count = vector.type.count * sizes[0] // sizes[1]
        return self.builder.bitcast(vector, ir.VectorType(kind, count))

    def pick(self, first: ir.Value, order: list[int], second: ir.Value = None) -> ir.Value:
        """Elements by number, where those of `second` follow those of `first`."""
        numbers = ir.VectorType(I32, len(order))(order)
        return self.builder.shuffle_vector(first, first if second is None else second, numbers)

    def zip(self, low: ir.Value, high: ir.Value, half: int) -> ir.Value:
        """Of every eight words, the first or the last four of each vector, in pairs."""
        count = low.type.count
        words = (at for at in range(count) if at % 8 // 4 == half)
        return self.pick(low, [each for at in words for each in (at, count + at)], high)

    def prefetch(self, pointer: ir.Value, offset: int, cache: int = 1) -> None:
        """Into the cache of that level."""
        # The flags: for reading, how near, data. The hint for data that is used only once would
        # halve the speed of a Xeon.
        flags = I32(0), I32(4 - cache), I32(1)
        self.call(
            "llvm.prefetch.p0", ir.VoidType(), self.at(pointer, offset, ir.IntType(8)), *flags
        )

    def keep_in_memory(self, pointer: ir.Value) -> None:
        """Make later code load what was stored there. It takes no instruction."""
        kind = ir.FunctionType(ir.VoidType(), [pointer.type])
        self.builder.asm(kind, "", "r,~{memory}", [pointer], side_effect=True)

    def larger(self, one: ir.Value, other: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed(">", one, other), one, other)

    def multiply_add(self, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        product = self.builder.fmul(left, right, flags=["contract"])
        return self.builder.fadd(product, total, flags=["contract"])

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def add_pairs(self, total: ir.Value, left: ir.Value, right: ir.Value, vnni: bool) -> ir.Value:
        """Multiply 16-bit words, and add each pair's two products to its lane of `total`."""
        builder = self.builder
        if vnni:  # the form that saturates, since LLVM would split the other in two again
            name = f"llvm.x86.avx512.vpdpwssds.{32 * self.lanes}"
            return self.call(
                name, self.integers, total, *(self.view(v, I32) for v in (left, right))
            )
        if self.lanes in _PAIR_PRODUCTS:
            products = self.call(_PAIR_PRODUCTS[self.lanes], self.integers, left, right)
            return builder.add(total, products)
        wide = ir.VectorType(I32, left.type.count)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        even, odd = (self.pick(products, list(range(at, wide.count, 2))) for at in (0, 1))
        return builder.add(total, builder.add(even, odd))

    def add_half(self, total: ir.Value, left: ir.Value, right: ir.Value, half: int) -> ir.Value:
        """Add the products of the first or the last half of the 16-bit words to `total`."""
        builder, own = self.builder, list(range(half * self.lanes, (half + 1) * self.lanes))
        wide = (builder.sext(self.pick(each, own), self.integers) for each in (left, right))
        return builder.add(total, builder.mul(*wide))

    def high_product(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """`left * right / 2**15` for 16-bit words, rounded. Only x86 has it."""
        return self.call(_HIGH_PRODUCTS[self.lanes], self.words, left, right)

    def repeated(self, vector: ir.Value) -> ir.Value:
        """A few 32-bit values, over and over across a register."""
        return self.pick(vector, [lane % vector.type.count for lane in range(self.lanes)])


def callable_from_kernels(emit: Callable[..., None], **options: Any) -> Any:
    """Let a kernel call `emit(builder, *arguments, **options)`, with the arguments as one tuple.

    Each is an integer, or else a pointer, given as a pair of an array and a flat index.
    """

    @intrinsic
    def call(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            def lowered(kind: Any, value: ir.Value) -> ir.Value:
                if isinstance(kind, types.Integer):
                    return value
                array, index = cgutils.unpack_tuple(builder, value)
                data = context.make_array(kind[0])(context, builder, array).data
                return builder.gep(data, [index])

            given = cgutils.unpack_tuple(builder, values[0])
            emit(builder, *map(lowered, arguments, given), **options)
            return context.get_dummy_value()

        return types.none(arguments), generate

    return call
