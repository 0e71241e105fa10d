"""Short sums of products, in each vector unit's instructions. A 32-bit lane holds several weights of one column."""

from llvmlite import ir

from djl_python.engine.kernels.emitter import BYTE, INT32, INT64, Emitter, Value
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
    if unit.byte_dot in ("sdot", "i8mm"):
        return _on_neon(emit, "sdot" if unit.byte_dot == "sdot" else "usdot", total, weights, inputs)
    wide = ir.VectorType(INT32, 4 * lanes)
    products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
    for start in range(4):
        total = builder.add(total, emit.shuffle(products, range(start, 4 * lanes, 4)))
    return total


def _on_neon(emit: Emitter, name: str, total: Value, weights: Value, inputs: Value) -> Value:
    """A vector is two of its registers."""
    low, high = (
        emit.call(
            f"llvm.aarch64.neon.{name}.v4i32.v16i8",
            ir.VectorType(INT32, 4),
            emit.shuffle(total, range(start, start + 4)),
            *(emit.shuffle(operand, range(4 * start, 4 * start + 16)) for operand in (weights, inputs)),
        )
        for start in (0, 4)
    )
    return emit.shuffle(low, range(8), high)


# i8mm multiplies two columns by two rows over two steps, so a register holds a block of 2 x 2 sums. Two vectors become
# such blocks when they are interleaved, register by register.
_INTERLEAVED = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
_APART = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)

Sums = list[list[Value]]  # for each row, a vector for each part of a panel


def _shuffle_pairs(emit: Emitter, rows: Sums, orders: tuple[tuple[int, ...], ...]) -> Sums:
    shuffled = [
        [emit.shuffle(one, order, other) for one, other in zip(first, second, strict=True)]
        for first, second in zip(rows[::2], rows[1::2], strict=False)
        for order in orders
    ]
    return shuffled + rows[len(shuffled) :]


def to_blocks(emit: Emitter, unit: VectorUnit, totals: Sums) -> Sums:
    return _shuffle_pairs(emit, totals, _INTERLEAVED) if unit.byte_dot == "i8mm" else totals


def from_blocks(emit: Emitter, unit: VectorUnit, totals: Sums) -> Sums:
    return _shuffle_pairs(emit, totals, _APART) if unit.byte_dot == "i8mm" else totals


def dot_two_steps(
    emit: Emitter, unit: VectorUnit, blocks: Sums, steps: tuple[list[Value], list[Value]], rows: list[Value]
) -> Sums:
    """With i8mm. `rows` are the addresses of each row's eight inputs. A last, odd row has plain sums."""
    columns = to_blocks(emit, unit, list(steps))
    added: Sums = []
    for first, second in zip(rows[::2], rows[1::2], strict=False):
        one, other = (emit.broadcast(emit.load(INT64, row), 2) for row in (first, second))
        inputs = emit.builder.bitcast(emit.shuffle(one, (0, 2, 0, 2), other), ir.VectorType(BYTE, 32))
        for weights in columns:
            pairs = zip(blocks[len(added)], weights, strict=True)
            added.append([_on_neon(emit, "usmmla", total, as_bytes(emit, each), inputs) for total, each in pairs])
    for totals in blocks[len(added) :]:
        for step, weights in enumerate(steps):
            quads = emit.broadcast(emit.load(INT32, rows[-1], 4 * step), unit.lanes)
            totals = [dot(emit, unit, total, each, quads) for total, each in zip(totals, weights, strict=True)]
        added.append(totals)
    return added


def dot_bfloat16(emit: Emitter, inputs: Value, weights: Value, total: Value) -> Value:
    """With AVX-512 BF16: add to each lane the products of its two weights and two inputs."""
    integers = ir.VectorType(INT32, total.type.count)
    pairs = (emit.builder.bitcast(each, integers) for each in (weights, inputs))
    return emit.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def flip_signs(emit: Emitter, quads: Value) -> Value:
    """From bytes that hold a weight plus 128 to signed ones."""
    return emit.builder.xor(quads, quads.type([0x80808080 - 2**32] * quads.type.count))
