"""The loop over grouped codes on every vector unit: compiled for its own CPU, and run if this CPU can."""

import ctypes
import re

import numpy as np
import pytest
from llvmlite import binding

from djl_python.engine.kernels.grouped.tile import GroupedOperands, GroupedTile, zero_in_sums
from djl_python.engine.kernels.host import FEATURES, IS_ARM
from djl_python.engine.weights.formats import grouped
from djl_python.engine.weights.gguf.blocks import BLOCK_TYPES
from tests.djl_python.engine.kernels.test_tiles import DOTS, compile_for, every_unit, is_for_arm
from tests.gguf_files import Type, random_blocks

ROWS, DEPTH = 7, 256
KINDS = (
    Type.Q4_1,
    Type.IQ4_NL,
    *(pytest.param(kind, marks=pytest.mark.thorough) for kind in (Type.Q5_K, Type.Q6_K, Type.Q8_0)),
)


def encode(codes, powers, zero):
    """As `grouped.inputs` describes: `[chunks, rows, bytes]`."""
    bases = 1.5 * 2**23 * powers
    sums = [part.sum(2, keepdims=True) * powers for part in (codes, *np.split(codes, 2, 2))]
    tails = np.concatenate([bases, *(-each if zero is None else bases + zero * each for each in sums)], 2)
    chunks = np.concatenate([codes.astype("i1"), tails.astype("f4").view("i1")], 2)
    return np.concatenate([chunks, np.ones((1, ROWS, 12), "f4").view("i1")])


@pytest.mark.parametrize("kind", KINDS)
@every_unit
def test_a_tile_has_its_instructions_and_multiplies(unit, kind, monkeypatch):
    scheme, columns = BLOCK_TYPES[kind].scheme, 2 * unit.lanes
    module, machine = compile_for(
        unit, GroupedOperands, lambda builder, at: GroupedTile(builder, unit, scheme, at).emit()
    )
    assert re.search(rf"\t{DOTS.get(unit.byte_dot, '')}", machine.emit_assembly(module))
    if is_for_arm(unit) != IS_ARM or not FEATURES.issuperset(unit.features):
        return

    rng, rows = np.random.default_rng(0), BLOCK_TYPES[kind].decode(random_blocks(kind, (columns, DEPTH)))
    codes, powers = (
        rng.integers(-127, 128, (DEPTH // 32, ROWS, 32)),
        np.exp2(rng.integers(-3, 1, (DEPTH // 32, ROWS, 1))),
    )
    codes[:, 0], rows.codes[0] = 127, 2**scheme.bits - 1  # so that a sum which saturates shows
    monkeypatch.setattr(grouped, "LANES", unit.lanes)
    geometry = grouped.GroupedGeometry(scheme, 1, columns, DEPTH, None)
    geometry.write(panel := np.zeros(geometry.size, np.uint8), 0, np.arange(columns), rows)
    inputs, outputs = encode(codes, powers, zero_in_sums(unit, scheme)), np.empty((ROWS, columns), "f4")
    operands = GroupedOperands(
        *(ROWS, inputs.ctypes.data, inputs.strides[0], panel.ctypes.data, DEPTH // scheme.span),
        *(outputs.ctypes.data, outputs.strides[0], 0),
    )
    with binding.create_mcjit_compiler(module, machine) as code:
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(operands))(code.get_function_address("tile"))(*operands)
    expected = (codes * powers).swapaxes(0, 1).reshape(ROWS, DEPTH) @ rows.floats().T
    np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=2e-3)
