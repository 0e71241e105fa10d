"""Checkpoints whose config and tensors are unusual: each gives transformers' logits, or is refused by name."""

import json

import pytest
import safetensors.torch
import torch

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.peft import PeftAdapter
from djl_python.serving.vision.loading import load_image_encoder
from protocol.config.media import ImageLimits
from protocol.config.settings import Options
from protocol.errors import LoadError
from tests.adapters import save_adapter
from tests.djl_python.engine.models import (
    assert_agrees_with_transformers,
    generate,
    greedy,
    open_engine,
    rope,
    save_tiny_model,
)
from tests.djl_python.serving.vision_models import save_vision_model

REQUESTS = greedy([list(range(5, 95)), list(range(100, 109)), list(range(200, 240))], 6)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
UNBIASED = {"attention_bias": False, "mlp_bias": False}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
RUNNERS = {
    "kernels": {"runner": "kernels"},
    "int8": {"quantize": "int8"},
    "packed": {"runner": "packed"},
    "own_cache": {"runner": "own_cache"},
    "device": {"runner": "device"},
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_weights(path, change):
    weights = safetensors.torch.load(path.read_bytes())
    change(weights)
    path.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    return path.parent


def drop(*names):
    return lambda weights: [weights.pop(name) for name in names]


def spoil(name, value):
    return lambda weights: weights[name].view(-1)[-1].fill_(value)


def answers_of(folder, **options):
    with open_engine(folder, max_rolling_batch_prefill_tokens=64, **options) as engine:
        return generate(engine, REQUESTS)


# The model's type, its config when it is saved, what the config says afterwards, and the tensors that go.
MISMATCHES = {
    "tied, with a head of its own": ("llama", {}, TIED, ()),
    "tied, with only a head": ("llama", {}, TIED, (EMBEDDING,)),
    "biases that the config denies": ("llama", BIASED, UNBIASED, ()),
    "biases in a family that has none": ("llama", BIASED, {"model_type": "mistral"}, ()),
    "an output bias in qwen2": ("llama", BIASED, {"model_type": "qwen2"}, ()),
    "no bias in the first layer": ("qwen2", {}, {}, ("model.layers.0.self_attn.v_proj.bias",)),
    "head norms in a family that has none": ("qwen3", {"head_dim": 10}, {"model_type": "llama"}, ()),
    "yarn's original context outside": ("llama", rope("yarn", factor=4.0), TRAINED, ()),
    "llama3's original context twice": ("llama", rope("llama3", **LLAMA3), TRAINED, ()),
    "a key of qwen's in mistral": ("mistral", {"sliding_window": 20}, {"max_window_layers": 1}, ()),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_the_kernels_read_a_checkpoint_as_transformers_does(tmp_path, name):
    model_type, saved, said, dropped = MISMATCHES[name]
    edit_config(save_tiny_model(tmp_path, model_type, **saved), **said)
    edit_weights(tmp_path / "model.safetensors", drop(*dropped))
    cold, warm = (answers_of(tmp_path, runner="kernels") for _ in range(2))
    assert cold == warm
    assert_agrees_with_transformers(tmp_path, REQUESTS, cold)


@pytest.mark.parametrize("runner", ["packed", "device"])
def test_a_head_that_differs_is_not_tied_under_transformers(tmp_path, runner):
    edit_config(save_tiny_model(tmp_path, "llama"), **TIED)
    assert_agrees_with_transformers(tmp_path, REQUESTS, answers_of(tmp_path, runner=runner))


def test_a_tied_head_that_was_saved_twice_is_packed_once(tmp_path):
    edit_config(save_tiny_model(tmp_path, "llama"), **TIED)
    edit_weights(tmp_path / "model.safetensors", lambda weights: weights[HEAD].copy_(weights[EMBEDDING]))
    with open_engine(tmp_path) as engine:
        assert engine.runner.model.head is engine.runner.model.embedding


def test_the_config_may_name_the_file_of_weights(tmp_path):
    (save_tiny_model(tmp_path, "llama") / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    edit_config(save_tiny_model(tmp_path, "llama"), transformers_weights="tuned.safetensors")
    edit_weights(tmp_path / "tuned.safetensors", lambda weights: weights[HEAD].neg_())
    assert_agrees_with_transformers(tmp_path, REQUESTS, answers_of(tmp_path, runner="kernels"))


@pytest.mark.parametrize(
    ("model_type", "said", "dropped", "cause"),
    [
        ("llama", {}, (HEAD,), "lacks lm_head.weight"),
        ("llama", {"num_hidden_layers": 3}, (), "lacks model.layers.2.* and 8 more"),
        ("llama", {"model_type": "qwen3", "head_dim": 10}, (), "lacks model.layers.0.self_attn.k_norm.weight"),
        ("mixtral", {}, ("model.norm.weight",), "lacks model.norm.weight"),
        ("llama", {"vocab_size": 300}, (), r"lm_head.weight has the shape \[301, 60\], but .* \[300, 60\]"),
        ("llama", {"is_causal": False}, (), "not causal"),
        ("bert", {}, (), "not causal"),
    ],
)
def test_what_transformers_would_make_up_is_refused(tmp_path, model_type, said, dropped, cause):
    edit_config(save_tiny_model(tmp_path, model_type), **said)
    with pytest.raises(LoadError, match=cause):
        open_engine(edit_weights(tmp_path / "model.safetensors", drop(*dropped)))


def test_a_header_that_misstates_a_type_is_refused(tmp_path):
    path = save_tiny_model(tmp_path, "llama", torch.float32) / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"F16"', 1))
    with pytest.raises(LoadError, match=r"bytes of lm_head\.weight do not fit"):
        open_engine(tmp_path)


@pytest.mark.parametrize(("chunk", "runner"), [(None, "auto"), (None, "device"), (48, "auto")])
def test_llama4_past_its_floor_scale(tmp_path, chunk, runner):
    sizes = {"head_dim": 16, "intermediate_size_mlp": 40, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    save_tiny_model(tmp_path, "llama4_text", floor_scale=32, attn_scale=1.0, attention_chunk_size=chunk, **sizes)
    if runner == "device":
        with pytest.raises(LoadError, match="position from the length of its cache"):
            open_engine(tmp_path, runner=runner)
    else:
        assert_agrees_with_transformers(tmp_path, REQUESTS, answers_of(tmp_path))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        (EMBEDDING, torch.nan, torch.bfloat16),
        ("model.layers.1.mlp.up_proj.weight", -torch.inf, torch.float16),
        ("model.norm.weight", torch.inf, torch.float32),
    ],
)
def test_one_weight_that_is_not_finite_fails_the_load(tmp_path, runner, name, value, dtype):
    edit_weights(save_tiny_model(tmp_path, "llama", dtype) / "model.safetensors", spoil(name, value))
    for _ in range(2):  # the first attempt must leave nothing in the cache that lets the second pass
        with pytest.raises(LoadError, match=f"{name} holds NaN or infinite"):
            open_engine(tmp_path, **RUNNERS[runner])


@pytest.mark.parametrize("runner", ["kernels", "int8", "transformers"])
def test_finite_weights_that_overflow_fail_the_load(tmp_path, runner):
    def enlarge(weights):
        weights[EMBEDDING][0] = 0
        weights["model.norm.weight"][:] = weights[HEAD][:] = 1e30

    edit_weights(save_tiny_model(tmp_path, "llama") / "model.safetensors", enlarge)
    with pytest.raises(LoadError, match="cannot produce a token"):
        open_engine(tmp_path, **RUNNERS.get(runner, {"runner": runner}))


def test_a_vision_model_is_checked_in_both_its_parts(tmp_path, smol_folder):
    save_vision_model(tmp_path, "idefics3", smol_folder)
    path = tmp_path / "model.safetensors"
    edit_weights(path, spoil("model.vision_model.post_layernorm.weight", torch.nan))
    with (
        open_engine(tmp_path, runner="packed") as engine,
        pytest.raises(LoadError, match=r"post_layernorm\.weight holds NaN"),
    ):
        load_image_encoder(Checkpoint(tmp_path), ImageLimits(), Options(), engine)
    edit_weights(path, spoil("model.text_model.embed_tokens.weight", torch.nan))
    for runner in ("kernels", "packed"):
        with pytest.raises(LoadError, match=r"embed_tokens\.weight holds NaN"):
            open_engine(tmp_path, runner=runner)
    save_vision_model(tmp_path, "idefics3", smol_folder)
    edit_weights(path, drop(HEAD))
    with pytest.raises(LoadError, match=r"lacks lm_head\.weight"):
        open_engine(tmp_path)


@pytest.mark.parametrize("is_safetensors", [True, False])
def test_an_adapter_that_is_not_finite_is_refused(tmp_path, is_safetensors):
    base = save_tiny_model(tmp_path / "base", "llama")
    adapter = save_adapter(tmp_path / "adapter", base, std=torch.inf, is_safetensors=is_safetensors)
    with open_engine(base) as engine, pytest.raises(LoadError, match=r"layers\.0\.mlp\.down_proj.* NaN or infinite"):
        PeftAdapter(adapter, engine.runner.adaptable, 16).load()


@pytest.mark.parametrize("run", [8, 2048, 4096, "file"])
def test_packed_weights_that_change_places_are_made_again(tmp_path, monkeypatch, run):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache"))
    expected = answers_of(folder := save_tiny_model(tmp_path / "model", "llama"))
    answers_of(save_tiny_model(tmp_path / "other", "llama", dtype=torch.float16))
    files = [path for path in tmp_path.glob("cache/weights/*/*") if path.name not in ("lock", "source")]
    sound = {path: path.read_bytes() for path in files}
    for path, data in sound.items():
        if run == "file":  # the two models' files have one size
            path.write_bytes(next((each for each in sound.values() if len(each) == len(data) and each != data), data))
        else:
            path.write_bytes(data[run : 2 * run] + data[:run] + data[2 * run :])
    assert {path: path.read_bytes() for path in files} != sound
    assert answers_of(folder) == expected
    answers_of(tmp_path / "other")
    assert {path: path.read_bytes() for path in files} == sound
