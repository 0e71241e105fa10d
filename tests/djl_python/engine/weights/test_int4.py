"""`option.quantize=int4`. `benchmarks.quantization` compares it with llama.cpp's Q4_K_M."""

import gguf
import numpy as np
import pytest
import transformers

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.models.description import find_all
from djl_python.engine.models.families import describe
from djl_python.engine.program.recipes import choose_recipe
from djl_python.engine.weights.formats.int4 import round_to
from djl_python.engine.weights.gguf.blocks import Q4_K, Q6_K
from djl_python.engine.weights.linear import Linear
from protocol.config.settings import Options
from tests.djl_python.engine.divergence import compare, reference_prose
from tests.gguf_files import Type

WEIGHTS = np.random.default_rng(0).standard_t(8, (50, 512)).astype(np.float32) / 50


def error(rounded):
    return np.linalg.norm(rounded - WEIGHTS) / np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize(
    ("scheme", "plain", "share"),
    [
        (Scheme(5, 16), Type.Q5_0, 0.97),
        (Q4_K, Type.Q4_0, 0.83),
        (Q4_K._replace(bits=5), Type.Q5_0, 0.83),
        (Q6_K, Type.Q5_0, 0.42),
    ],
)
def test_the_search_beats_plain_rounding(scheme, plain, share):
    assert error(round_to(scheme, WEIGHTS).floats()) < share * error(
        gguf.dequantize(gguf.quantize(WEIGHTS, plain), plain)
    )


@pytest.mark.parametrize("scheme", [Scheme(5, 16), Q4_K, Q6_K])
def test_rows_that_are_constant_or_have_no_negative_weight(scheme):
    rows = np.stack([np.zeros(256), np.ones(256), -np.ones(256), np.linspace(0, 1, 256)]).astype(np.float32)
    np.testing.assert_allclose(round_to(scheme, rows).floats(), rows, atol=0.04)


@pytest.mark.parametrize("layers", [2, 16, 22, 24, 30, 62])
def test_it_takes_no_more_bytes_than_q4_k_m(layers):
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=8).to_dict()
    model, ours, theirs = describe(config, Options()).decoder, 0, 0
    for linear in find_all(Linear, model):
        for module in linear.modules:
            index = int(module.name.split(".")[1]) if "." in module.name else -1
            is_favoured = index < layers // 8 or index >= 7 * layers // 8 or (index - layers // 8) % 3 == 2
            is_wide = linear is model.head or (is_favoured and module.name.endswith(("v_proj", "down_proj")))
            ours += (
                module.outputs
                * linear.inputs
                * choose_recipe(model, Options(quantize="int4"))(linear, module).span_bytes
            )
            theirs += module.outputs * linear.inputs * gguf.GGML_QUANT_SIZES[Type.Q6_K if is_wide else Type.Q4_K][1]
    assert 0.99 * theirs < ours <= theirs


@pytest.mark.thorough
def test_smollm2_predicts_nearly_the_same(smol_folder):
    (found,) = compare(smol_folder, [(smol_folder, {"quantize": "int4"})], reference_prose()[:20_000], 2, 160)
    assert 0.01 < found.divergence < 0.06
