"""A loaded model owns its weights, whatever becomes of their file."""

import pytest
import torch

from djl_python.engine.weights.mapped import detach_from_files
from tests.djl_python.engine.models import generate, greedy, load_reference, open_engine, save_tiny_model


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path, "llama", torch.float32, tie_word_embeddings=True)


def test_a_detached_model_outlives_its_file(folder):
    mapped, detached, ids = load_reference(folder), load_reference(folder), torch.tensor([[1, 2, 3]])
    before = mapped(ids).logits
    detach_from_files(detached)
    overwrite(folder / "model.safetensors")
    assert torch.allclose(detached(ids).logits, before, atol=1e-5)
    assert not mapped(ids).logits.any()
    assert detached.lm_head.weight is detached.get_input_embeddings().weight


@pytest.mark.parametrize("runner", ["kernels", "packed", "own_cache", "device"])
def test_every_runner_outlives_the_file(folder, runner):
    with open_engine(folder, runner=runner, enable_prefix_caching=False) as engine:

        def answer():
            return [(pick.token, pick.logprob) for pick in generate(engine, greedy([[1, 2, 3]], 4))[0]]

        before = answer()
        overwrite(folder / "model.safetensors")
        assert answer() == before
