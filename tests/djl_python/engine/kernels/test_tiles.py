"""Every vector unit's inner loops: compiled for its own CPU, and run against numpy if this CPU can."""

import ctypes
import re

import numpy as np
import pytest
from llvmlite import binding, ir

from djl_python.engine.kernels.emitter import ADDRESS, INT64
from djl_python.engine.kernels.host import ARM_UNITS, FEATURES, IS_ARM, PORTABLE_UNITS, X86_UNITS
from djl_python.engine.kernels.tiles import GROUP, STRIPES, Operands, emit_tile, height

DEPTH = GROUP + 64  # the last group is short
DOTS = {"vnni": "vpdpbusd", "pairs": "vpmaddubsw", "sdot": "sdot", "i8mm": "usmmla"}

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()


def build(unit, form):
    def emit(builder, at):
        emit_tile(builder, unit, form, STRIPES, at._replace(rows=INT64(height(unit, form))))

    return compile_for(unit, Operands, emit)


def compile_for(unit, operands, emit, is_arm=None):
    """A function named `tile`, of those operands."""
    is_arm = is_for_arm(unit) if is_arm is None else is_arm
    features = ",".join(f"+{feature}" for feature in unit.features)
    triple = binding.get_process_triple() if is_arm == IS_ARM else f"{'aarch64' if is_arm else 'x86_64'}-linux-gnu"
    features = features or "+f16c" * (not is_arm)  # or float16 takes a library that is not linked here
    module = ir.Module()
    kinds = dict.fromkeys(("inputs", "panel", "scales", "outputs", "upcoming"), ADDRESS)
    signature = ir.FunctionType(ir.VoidType(), [kinds.get(name, INT64) for name in operands._fields])
    builder = ir.IRBuilder((function := ir.Function(module, signature, "tile")).append_basic_block())
    emit(builder, operands(*function.args)._replace(accumulates=ir.IntType(1)(0)))
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    parsed, passes = binding.parse_assembly(str(module)), binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return parsed, machine


def int8_case(rng, rows, columns):
    """The first row and column are as large as they may be, so a sum that saturates shows."""
    inputs, weights = rng.integers(-64, 65, (rows, 2, GROUP)), rng.integers(-127, 128, (DEPTH, columns))
    inputs[0], weights[:, 0] = -64, 127
    inputs[:, 1, DEPTH - GROUP :] = 0
    scales = rng.uniform(0.5, 2, (rows, 2, 1)).astype("f4")
    fields = inputs.astype("i1"), scales.view("i1"), (-128 * inputs.sum(2, keepdims=True)).astype("i4").view("i1")
    steps = (weights + 128).astype("u1").reshape(-1, 4, columns).transpose(0, 2, 1)
    return np.concatenate(fields, 2), steps, (inputs * scales).reshape(rows, -1)[:, :DEPTH] @ weights


def bfloat16_case(rng, rows, columns):
    inputs, weights = rng.normal(size=(rows, DEPTH)).astype("f4"), rng.integers(-127, 128, (DEPTH, columns))
    halves = weights.astype("f4").view("u2")[:, 1::2]
    return inputs, halves.reshape(DEPTH, 2, -1, 4).swapaxes(1, 2), inputs @ weights


def pairs_case(rng, rows, columns):
    inputs, weights = rng.integers(-127, 128, (rows, DEPTH - 32)), rng.integers(-127, 128, (DEPTH - 32, columns))
    halved, halves = (each.astype("f4").view("u2")[:, 1::2].copy() for each in (inputs, weights))
    return halved, halves.reshape(-1, 2, columns).swapaxes(1, 2), inputs @ weights


def bytes_case(rng, rows, columns):
    inputs, weights = rng.normal(size=(rows, DEPTH)).astype("f4"), rng.integers(-127, 128, (DEPTH, columns), "i1")
    return inputs, weights, inputs @ weights


def run_tile(compiled, inputs, steps, columns):
    """Its outputs, and the scales that it was given."""
    panel = np.stack([steps[stripe::STRIPES] for stripe in range(STRIPES)]).copy()
    scales, outputs = np.linspace(1, 2, columns, dtype="f4"), np.empty((len(inputs), columns), "f4")
    operands = Operands(
        *(len(inputs), inputs.ctypes.data, inputs.strides[0], panel.ctypes.data, panel.strides[0], len(steps)),
        *(scales.ctypes.data, outputs.ctypes.data, outputs.strides[0], 0, 0, 0),
    )
    with binding.create_mcjit_compiler(*compiled) as code:
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(operands))(code.get_function_address("tile"))(*operands)
    return outputs, scales


def is_for_arm(unit):
    return unit in ARM_UNITS or (unit not in X86_UNITS and IS_ARM)


every_unit = pytest.mark.parametrize("unit", [*X86_UNITS, *ARM_UNITS, PORTABLE_UNITS[8]], ids=lambda unit: unit.name)


@pytest.mark.parametrize("form", ["int8", "bfloat16"])
@every_unit
def test_a_tile_compiles_to_its_instructions(unit, form):
    (module, machine), is_arm = build(unit, form), is_for_arm(unit)
    wanted = DOTS.get(unit.byte_dot, "") if form == "int8" else "fmla" if is_arm else "vfmadd" * bool(unit.features)
    loop = max(re.split(r"\n\.L\w+:", machine.emit_assembly(module)), key=lambda block: block.count(wanted))
    assert re.search(rf"\t{wanted}\w*\t.*{'zmm' * (unit.lanes == 16)}", loop)
    spills = re.findall(r"mm\d+, -?\d*\(%rsp\)", loop)
    assert unit not in X86_UNITS or len(spills) < loop.count(wanted) / 10


@pytest.mark.parametrize(("form", "case"), [("int8", int8_case), ("bfloat16", bfloat16_case), ("bytes", bytes_case)])
@every_unit
def test_a_tile_multiplies(unit, form, case):
    if is_for_arm(unit) != IS_ARM or not FEATURES.issuperset(unit.features):
        pytest.skip(f"this CPU has no {unit.name}")
    inputs, steps, expected = case(np.random.default_rng(0), height(unit, form), 2 * unit.lanes)
    outputs, scales = run_tile(build(unit, form), inputs, steps, 2 * unit.lanes)
    np.testing.assert_allclose(outputs, expected * (scales if form == "int8" else 1), rtol=1e-5, atol=0.02)
