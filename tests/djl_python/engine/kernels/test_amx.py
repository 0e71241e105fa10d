"""The tile program for AMX: compiled for a CPU that has it, and run on a model of its instructions."""

import os
import subprocess
import sys

import numpy as np
import pytest

from djl_python.engine.kernels.amx_tile import AmxInstructions, AmxTile
from djl_python.engine.kernels.formats import SPARE_ROWS
from djl_python.engine.kernels.host import HAS_BFLOAT16_DOT, PORTABLE_UNITS, X86_UNITS
from djl_python.engine.kernels.tiles import Operands, emit_tile
from tests.djl_python.engine.kernels import amx_model
from tests.djl_python.engine.kernels.test_tiles import compile_for, int8_case, pairs_case, run_tile

PLAIN = PORTABLE_UNITS[16]

ON_THE_MODEL = """
import logging, sys
import numpy as np
from djl_python.engine.kernels import amx, amx_tile
from tests.djl_python.engine import products
from tests.djl_python.engine.kernels import amx_model

logging.basicConfig(level="INFO", stream=sys.stdout)
amx.is_allowed, amx_tile.AmxInstructions = lambda: True, amx_model.ModelledInstructions
chance = np.random.default_rng(0)
weights, inputs = chance.normal(size=(64, 320)).astype("f4"), chance.normal(size=(61, 352)).astype("f4")

def multiply(form):
    amx.serves.cache_clear()
    return products.multiply(products.pack_rows(form, weights, weights.shape), inputs)

on_amx = multiply("int8")
if "pairs" in sys.argv:
    assert abs(multiply("BF16 pairs") - inputs[:, :320] @ weights.T).max() < 0.3
amx_model.UNIT.tdpbsud = lambda *_: None
assert np.array_equal(on_amx, multiply("int8")) and not amx_model.UNIT.faults
"""


@pytest.mark.parametrize(("form", "instruction"), [("int8", "tdpbsud"), ("bfloat16 pairs", "tdpbf16ps")])
def test_it_compiles_to_its_instructions(form, instruction):
    unit = X86_UNITS[0]._replace(features=(*X86_UNITS[0].features, "amx-tile", "amx-int8", "amx-bf16"))
    module, machine = compile_for(
        unit, Operands, lambda builder, at: AmxTile(AmxInstructions(builder), form, at).emit(), False
    )
    code = machine.emit_assembly(module)
    assert (code.count(instruction), code.count("ldtilecfg"), code.count("tilerelease")) == (4, 1, 1)


@pytest.mark.parametrize("rows", [1, 16, 17, 48])
@pytest.mark.parametrize(("form", "case"), [("int8", int8_case), ("bfloat16 pairs", pairs_case)])
def test_on_the_model_it_multiplies_and_for_int8_has_the_bits_of_the_plain_tile(form, case, rows):
    inputs, steps, expected = case(np.random.default_rng(0), rows + SPARE_ROWS, 32)
    compiled = compile_for(
        PLAIN, Operands, lambda builder, at: AmxTile(amx_model.ModelledInstructions(builder), form, at).emit()
    )
    outputs, scales = run_tile(compiled, inputs[:rows], steps, 32)
    assert not amx_model.UNIT.faults
    np.testing.assert_allclose(outputs, expected[:rows] * (scales if form == "int8" else 1), rtol=1e-5, atol=0.02)
    if form == "int8":
        plain = compile_for(
            PLAIN, Operands, lambda builder, at: emit_tile(builder, PLAIN, form, 4, at._replace(rows=at.rows.type(1)))
        )
        np.testing.assert_array_equal(outputs[-1:], run_tile(plain, inputs[rows - 1 : rows], steps, 32)[0])


@pytest.mark.thorough
def test_a_load_takes_amx_only_if_it_agrees_with_the_vector_unit(tmp_path):
    """It has a cache of its own, since this machine code calls into Python."""
    own = {"ROLLSERVE_CACHE_DIR": str(tmp_path)} | ({} if HAS_BFLOAT16_DOT else {"ROLLSERVE_LANES": "16"})
    command = sys.executable, "-c", ON_THE_MODEL, *["pairs"] * HAS_BFLOAT16_DOT
    log = subprocess.check_output(command, env=os.environ | own, text=True)
    assert "Products of int8 run on AMX" in log and "so it is not used" in log.splitlines()[-1]
    assert ("bfloat16 run on AMX" in log) == HAS_BFLOAT16_DOT
