"""The kernel runner against transformers in float32. Run with -s to see near-ties and the largest differences."""

import json
import os
import subprocess
import sys

import pytest
import torch

from protocol.errors import LoadError
from protocol.tokenizer.tokenizer import Tokenizer
from tests.djl_python.engine.models import (
    assert_agrees_with_transformers,
    generate,
    greedy,
    open_engine,
    random_prompts,
    rope,
    save_tiny_model,
)
from tests.support import ROOT

PROMPTS = [
    "The capital of France is",
    "Describe a harbour at night.",
    "def fibonacci(n):\n",
    "Once upon a time, in a village at the foot of a glacier,",
    "1, 1, 2, 3, 5, 8,",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "Dear Ms. Okafor,\n\nThank you for",
    "SELECT name, COUNT(*) FROM",
    "La cuisine française est",
    "東京は日本の",
    "To make bread you need",
    "The theorem states that for every prime p,",
    '{"name": "Ada", "languages": [',
    "Q: How many legs has a spider?\nA:",
    "In 1969,",
    "# Installation\n\n",
    "🦉 Owls are",
    "A",
    "The committee met on Tuesday and agreed on nothing. " * 20,
    "Photosynthesis turns light into",
]


SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
ON_KERNELS = {
    "llama": ("llama", {}),
    "llama-fp16": ("llama", {"dtype": torch.float16}),
    "llama-fp32-sharded": ("llama", {"dtype": torch.float32, "max_shard_size": "60KB"}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "llama-staggered-rows": ("llama", {"intermediate_size": 4096}),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED) | {"head_dim": 32}),
    "llama-yarn": ("llama", rope("yarn", **SCALED) | {"head_dim": 32}),
    "llama-yarn-tuned": ("llama", rope("yarn", mscale=2.0, mscale_all_dim=1.0, beta_fast=8, truncate=False, **SCALED)),
    "mistral-past-window": ("mistral", {"sliding_window": 37}),
    "qwen2": ("qwen2", {}),
    "qwen2-one-sliding-layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def check(folder, requests):
    with open_engine(folder, max_rolling_batch_prefill_tokens=100) as engine:
        assert engine.runner.name == "CPU kernels"
        assert_agrees_with_transformers(folder, requests, generate(engine, requests))


@pytest.mark.parametrize("prompts", [PROMPTS[2::4], pytest.param(PROMPTS, marks=pytest.mark.thorough)], ids=len)
def test_smollm2(smol_folder, prompts):
    tokenizer = Tokenizer((smol_folder / "tokenizer.json").read_bytes())
    check(smol_folder, greedy(map(tokenizer.encode, prompts)))


@pytest.mark.parametrize("name", ON_KERNELS)
def test_kernel_architectures(tmp_path, name):
    model_type, config = ON_KERNELS[name]
    check(save_tiny_model(tmp_path, model_type, **config), random_prompts(20))


def test_rope_scaling_in_the_older_spelling(tmp_path):
    path = save_tiny_model(tmp_path, "llama") / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rope_theta": 777, "rope_scaling": {"type": "yarn", **SCALED}}))
    check(tmp_path, random_prompts(4))


@pytest.mark.thorough  # compiles every kernel a second time
def test_the_other_vector_width():
    from djl_python.engine.kernels.host import LANES

    tests = f"{__file__}::test_kernel_architectures[mistral-past-window]", "tests/djl_python/engine/test_sampler.py"
    environment = os.environ | {"ROLLSERVE_LANES": "8" if LANES == 16 else "16"}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n0", "-k", "not device", *tests], env=environment, cwd=ROOT, check=True
    )


def test_a_damaged_checkpoint_is_named(tmp_path):
    whole = (path := save_tiny_model(tmp_path, "llama") / "model.safetensors").read_bytes()
    for damaged, cause in ((whole[:-100], "it is cut short"), (whole.replace(b"shape", b"shapf"), "its header is")):
        path.write_bytes(damaged)
        with pytest.raises(LoadError, match=rf"model\.safetensors: {cause}"):
            open_engine(tmp_path)


def test_a_tensor_of_the_wrong_shape_never_reaches_the_kernels(tmp_path):
    path = save_tiny_model(tmp_path, "llama") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 200}))
    with pytest.raises(LoadError, match=r"gate_proj\.weight of shape \[200, 60\]"):
        open_engine(tmp_path, runner="kernels")
