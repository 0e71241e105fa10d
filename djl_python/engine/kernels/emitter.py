"""LLVM IR for vectors of any width. It needs no Numba context, so it can be emitted for another CPU than this one."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

Value: TypeAlias = Any  # of the IR

BYTE, INT32, INT64, FLOAT = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS = BYTE.as_pointer()


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *operands: Value) -> Value:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), operands)

    def offset(self, address: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        """`address` moved by each term's product, in bytes."""
        address = self.builder.bitcast(address, ADDRESS)
        for factors in terms:
            left, right = (INT64(factor) if isinstance(factor, int) else factor for factor in factors)
            address = self.builder.gep(address, [self.builder.mul(left, right)])
        return address

    def load(self, kind: Any, address: Value, offset: int = 0) -> Value:
        return self.builder.load(self.builder.bitcast(self.offset(address, (offset, 1)), kind.as_pointer()), align=1)

    def store(self, value: Value, address: Value, offset: int = 0) -> None:
        self.builder.store(value, self.builder.bitcast(self.offset(address, (offset, 1)), value.type.as_pointer()), 1)

    def stack(self, kind: Any, count: int) -> Value:
        """A pointer to so many values on the stack, which begin at a cache line."""
        first = cgutils.alloca_once(self.builder, kind, count)
        first.align = 64
        return first

    def shuffle(self, vector: Value, lanes: Iterable[int], other: Value | None = None) -> Value:
        sampled = list(lanes)
        return self.builder.shuffle_vector(vector, other or vector, ir.VectorType(INT32, len(sampled))(sampled))

    def swap(self, vector: Value, distance: int) -> Value:
        """Exchange each lane with the one whose index differs in the bit `distance`."""
        return self.shuffle(vector, (lane ^ distance for lane in range(vector.type.count)))

    def broadcast(self, value: Value, lanes: int) -> Value:
        first = self.builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, INT32(0))
        return self.shuffle(first, [0] * lanes)

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        return self.call(f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)

    def maximum(self, left: Value, right: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", left, right), left, right)

    def fold(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """Reduce the lanes to one value, as a fixed tree."""
        while half := vector.type.count // 2:
            vector = combine(self.shuffle(vector, range(half)), self.shuffle(vector, range(half, 2 * half)))
        return self.builder.extract_element(vector, INT32(0))

    def fence(self) -> None:
        """No load moves across it, or is merged with one on the other side. It costs no instruction."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)

    def pin(self, value: Value, register: str) -> Value:
        """The same value, in a register of that class. LLVM can no longer tell how it came about."""
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], True)

    def prefetch(self, address: Value, cache_level: int) -> None:
        """It never faults, so any address will do."""
        read, data = INT32(0), INT32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, read, INT32(4 - cache_level), data)
