"""Sums of products of bytes, in each vector unit's instructions. A 32-bit lane holds four bytes of one column."""

from llvmlite import ir

from djl_python.engine.kernels.emitter import BYTE, INT32, Emitter, Value
from djl_python.engine.kernels.host import X86_UNITS, VectorUnit

SHORT = ir.IntType(16)


def as_bytes(emit: Emitter, quads: Value) -> Value:
    return emit.builder.bitcast(quads, ir.VectorType(BYTE, 4 * quads.type.count))


def in_order(emit: Emitter, unit: VectorUnit, total: Value) -> Value:
    """Left alone, LLVM gathers loads early and regroups integer sums. On x86 that takes too many registers."""
    return emit.pin(total, "v") if unit in X86_UNITS else total


def multiply_pairs(emit: Emitter, weights: Value, inputs: Value) -> Value:
    """On x86: unsigned weights times signed inputs, with neighbours added. That saturates at 16 bits."""
    lanes = weights.type.count
    name = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    return emit.call(
        f"llvm.x86.{name}", ir.VectorType(SHORT, 2 * lanes), as_bytes(emit, weights), as_bytes(emit, inputs)
    )


def add_pairs(emit: Emitter, pairs: Value) -> Value:
    """On x86: from the results of `multiply_pairs` to a sum for each lane."""
    lanes = pairs.type.count // 2
    name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    return emit.call(f"llvm.x86.{name}", ir.VectorType(INT32, lanes), pairs, pairs.type([1] * 2 * lanes))


def dot(emit: Emitter, unit: VectorUnit, total: Value, weights: Value, inputs: Value) -> Value:
    """Add to each lane the products of its four weights and four signed inputs. Only `sdot` takes signed weights."""
    builder, lanes = emit.builder, unit.lanes
    if unit.byte_dot == "vnni":
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return in_order(emit, unit, emit.call(name, total.type, total, weights, inputs))
    if unit.byte_dot == "pairs":
        return in_order(emit, unit, builder.add(total, add_pairs(emit, multiply_pairs(emit, weights, inputs))))
    weights, inputs = as_bytes(emit, weights), as_bytes(emit, inputs)
    if unit.byte_dot == "sdot":
        low, high = (
            emit.call(
                "llvm.aarch64.neon.sdot.v4i32.v16i8",
                ir.VectorType(INT32, 4),
                emit.shuffle(total, range(start, start + 4)),
                *(emit.shuffle(operand, range(4 * start, 4 * start + 16)) for operand in (weights, inputs)),
            )
            for start in (0, 4)
        )
        return emit.shuffle(low, range(lanes), high)
    wide = ir.VectorType(INT32, 4 * lanes)
    products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
    for start in range(4):
        total = builder.add(total, emit.shuffle(products, range(start, 4 * lanes, 4)))
    return total


def flip_signs(emit: Emitter, quads: Value) -> Value:
    """From bytes that hold a weight plus 128 to signed ones."""
    return emit.builder.xor(quads, quads.type([0x80808080 - 2**32] * quads.type.count))
