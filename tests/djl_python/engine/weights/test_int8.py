"""`option.quantize=int8`. `test_determinism` and `test_tiles` cover it too."""

import numba
import numpy as np
import pytest

from djl_python.engine.kernels.quantization import MIXED, RotatedInputs, encode_rotated
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest
from tests.djl_python.engine.divergence import compare, reference_prose
from tests.djl_python.engine.models import assert_agrees_with_transformers, generate, open_engine, save_tiny_model


def test_smollm2_predicts_nearly_the_same(smol_folder):
    (found,) = compare(
        smol_folder, [(smol_folder, {"quantize": "int8"})], reference_prose()[:20_000], passages=2, length=160
    )
    assert 0 < found.divergence < 0.01
    assert found.perplexities[1] == pytest.approx(found.perplexities[0], rel=0.02)


@pytest.mark.parametrize("mlp_size", [101, 4096])  # rows of the second lie a page further apart
def test_padded_sizes_biases_and_a_separate_unembedding(tmp_path, mlp_size):
    requests = [GenerationRequest(prompt_ids=list(range(start, 60)), max_new_tokens=9) for start in (0, 20, 59)]
    with open_engine(save_tiny_model(tmp_path, "qwen2", intermediate_size=mlp_size), quantize="int8") as engine:
        assert_agrees_with_transformers(tmp_path, requests, generate(engine, requests), tolerance=0.3, near_tie=0.3)


def test_activations_are_rotated_and_rounded_so_that_no_pair_saturates():
    hadamard = np.array([[(-1) ** (row & column).bit_count() for column in range(MIXED)] for row in range(MIXED)]) / 8
    rows = np.random.default_rng(0).standard_cauchy((50, GROUP)).astype("f4")
    rows[0], rows[1, 1:] = 0, 0  # the second rotates to equal entries
    encode, codes = numba.njit(lambda *call: encode_rotated(*call)), np.zeros((50, GROUP_BYTES), "i1")
    for index, row in enumerate(rows):
        encode(RotatedInputs(1), row, codes.reshape(50, 1, -1), index)
    levels, scales, sums = codes[:, :GROUP].astype(int), codes[:, GROUP:-4].view("f4"), codes[:, -4:].view("i4")
    rotated = (rows.reshape(-1, MIXED) @ hadamard).reshape(rows.shape)
    assert (abs(levels * scales - rotated) <= 0.501 * scales).all()
    assert 255 * abs(levels[:, ::2] + levels[:, 1::2]).max() < 2**15
    assert sums[:, 0].tolist() == (-128 * levels.sum(1)).tolist()


def test_a_model_that_the_kernels_cannot_run_is_refused_rather_than_served_unquantized(tmp_path):
    with pytest.raises(LoadError, match=r"option\.quantize.*mish"):
        open_engine(save_tiny_model(tmp_path, "llama", hidden_act="mish"), quantize="int8")
