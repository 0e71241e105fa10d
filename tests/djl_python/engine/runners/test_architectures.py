"""Models outside the kernels, in batches of mixed lengths, against transformers' own `generate`."""

import logging
import threading
import time

import pytest
import torch

from protocol.errors import LoadError
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest
from tests.djl_python.engine.models import (
    assert_equals_generate,
    generate,
    greedy,
    load_reference,
    open_engine,
    random_prompts,
    rope,
    save_tiny_model,
    stop_pacing,
)

PACKED, OWN_CACHE = "transformers, packed", "transformers, own cache"
BARE = {"vocab_size": 301, "hidden_size": 48, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"intermediate_size": 100, "num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"head_dim": 16, "sliding_window": 37}
LONG_ROPE = rope("longrope", short_factor=[1.0] * 5, long_factor=[3.0] * 5) | {
    "original_max_position_embeddings": 256,
    "pad_token_id": 0,
}
# By name: the runner that `option.runner=transformers` must choose, the model type and its config.
MODELS = {
    "gpt2": (PACKED, "gpt2", {"sizes": BARE, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": (PACKED, "gpt_neox", {"sizes": BARE, "num_attention_heads": 3, "intermediate_size": 101}),
    "opt": (PACKED, "opt", {"sizes": BARE, "num_attention_heads": 4, "ffn_dim": 1024, "word_embed_proj_dim": 32}),
    "phi3": (PACKED, "phi3", {"pad_token_id": 0}),
    "gemma2-capped": (PACKED, "gemma2", WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
    "gemma3": (PACKED, "gemma3_text", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "mistral-past-window": (PACKED, "mistral", WINDOW),
    "mixtral": (PACKED, "mixtral", EXPERTS),
    "qwen2_moe-window-in-mask": (
        *(PACKED, "qwen2_moe"),
        {"num_experts": 4, "moe_intermediate_size": 20, "use_sliding_window": True, "sliding_window": 37},
    ),
    "falcon": (PACKED, "falcon", {"sizes": BARE, "num_attention_heads": 4}),
    "gpt_oss-sinks": (PACKED, "gpt_oss", EXPERTS | WINDOW | rope("default")),
    "deepseek_v3-narrow-values": (
        *(PACKED, "deepseek_v3"),
        {"num_key_value_heads": 6, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 10},
    ),
    "llama-dynamic-rope": (PACKED, "llama", rope("dynamic", factor=2.0)),
    "falcon-alibi": (OWN_CACHE, "falcon", {"sizes": BARE, "num_attention_heads": 4, "alibi": True}),
    "bloom": (OWN_CACHE, "bloom", {"sizes": BARE, "n_head": 4}),
    "mpt": (OWN_CACHE, "mpt", {"sizes": BARE, "n_heads": 4}),
    "mamba": (OWN_CACHE, "mamba", {"sizes": BARE}),
    "jamba-hybrid": (OWN_CACHE, "jamba", EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "lfm2-hybrid": (OWN_CACHE, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "phi3-longrope": (OWN_CACHE, "phi3", LONG_ROPE),
}


def save(folder, name):
    _, model_type, config = MODELS[name]
    return save_tiny_model(folder, model_type, **config)


def open_on_transformers(folder, **options):
    return open_engine(folder, **{"runner": "transformers", "max_rolling_batch_prefill_tokens": 100} | options)


def watch_passes(engine):
    """The shape of the token ids in each pass to come."""
    shapes = []
    stop_pacing(engine)
    engine.runner.model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: shapes.append(tuple(ids[0].shape))
    )
    return shapes


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_gives_what_generate_gives_each_alone(tmp_path, name):
    requests = random_prompts(5, new_tokens=20)
    with open_on_transformers(save(tmp_path, name)) as engine:
        assert engine.runner.name == MODELS[name][0]
        passes = watch_passes(engine)
        assert_equals_generate(load_reference(tmp_path), requests, generate(engine, requests))
    if name != "phi3-longrope":
        assert len(passes) < sum(request.max_new_tokens for request in requests) / 2


@pytest.mark.thorough
def test_distilgpt2(gpt2_folder):
    tokenizer = Tokenizer((gpt2_folder / "tokenizer.json").read_bytes())
    texts = "The capital of France is", "def fibonacci(n):\n", "The committee met and agreed on nothing. " * 20
    requests = greedy(map(tokenizer.encode, texts), 20)
    with open_on_transformers(gpt2_folder) as engine:
        assert engine.runner.name == PACKED
        assert_equals_generate(load_reference(gpt2_folder), requests, generate(engine, requests))


@pytest.mark.parametrize(
    ("name", "runner"),
    [("gemma2-capped", "packed"), pytest.param("gemma3", "own_cache", marks=pytest.mark.thorough), ("mamba", "auto")],
)
def test_sequences_that_pause_fork_and_are_preempted(tmp_path, name, runner):
    requests = greedy([list(range(start, start + 40 + start)) for start in range(3, 8)], 50)
    with open_on_transformers(save(tmp_path, name), runner=runner, kv_cache_tokens=384) as engine:
        sequences = [each for one in requests for each in engine.add(one.model_copy(update={"sequences": 2}))]
        picks = {sequence: [] for sequence in sequences}
        for step in range(1000):
            sequences[1].is_paused = 5 < step < 12
            for result in engine.step():
                picks[result.sequence].append(result.sampled)
        assert engine.scheduler.preemptions
    for index in range(2):
        assert_equals_generate(load_reference(tmp_path), requests, list(picks.values())[index::2])


def test_a_packed_model_reuses_a_prefix(tmp_path):
    first, second = requests = greedy([[*range(100), 7], [*range(100), 8]], 5)
    with open_on_transformers(save(tmp_path, "gpt2"), max_speculative_tokens=0) as engine:
        answers, passes = generate(engine, [first]), watch_passes(engine)
        assert_equals_generate(load_reference(tmp_path), requests, answers + generate(engine, [second]))
    assert passes[0] == (1, 101 - 96)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("bloom", [(1, 91), (1, 9), (1, 1), (1, 59), (2, 1), (1, 1)]),
        ("mamba", [(1, 150), (1, 1), (1, 9), (2, 1), (1, 1)]),  # its prompts are not split
    ],
)
def test_native_caches_are_kept_and_decodes_share_a_pass(tmp_path, name, passes):
    with open_on_transformers(save(tmp_path, name)) as engine:
        seen = watch_passes(engine)
        generate(engine, greedy([[5] * 150, [6] * 9], 3))
    assert seen == passes


def test_short_sequences_are_not_padded_to_a_long_one(tmp_path):
    with open_on_transformers(save(tmp_path, "bloom"), max_rolling_batch_prefill_tokens=4000) as engine:
        seen = watch_passes(engine)
        generate(engine, greedy([[5] * 2000, *[[6]] * 8], 2))
    assert seen[-2:] == [(2, 1), (7, 1)]


@pytest.mark.parametrize(("context", "runner"), [(256, PACKED), (266, OWN_CACHE)])
def test_longrope_is_packed_only_within_its_original_context(tmp_path, context, runner):
    requests = greedy([list(range(context - 20)), [4]], 20)
    with open_on_transformers(save(tmp_path, "phi3-longrope"), max_model_len=context) as engine:
        assert engine.runner.name == runner
        assert_equals_generate(load_reference(tmp_path), requests, generate(engine, requests), use_cache=False)


def test_the_log_gives_the_reason_and_an_option_cannot_force_a_wrong_runner(tmp_path, caplog):
    with caplog.at_level(logging.INFO), open_on_transformers(save(tmp_path, "bloom")):
        assert "own cache, since it does not use transformers' attention interface" in caplog.text
    with pytest.raises(LoadError, match=r"option\.runner is packed, but .* attention interface"):
        open_engine(tmp_path, runner="packed")


def test_a_model_that_mixes_tokens_outside_attention_is_not_packed(tmp_path, caplog, monkeypatch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    usual = GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, hidden: usual(self, hidden.cumsum(1)))
    with caplog.at_level(logging.INFO), open_on_transformers(save(tmp_path, "gpt2")) as engine:
        assert engine.runner.name == OWN_CACHE
    assert "own cache, since its logits in a batch differ" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_replaced_layer_still_has_its_weight(tmp_path, dtype):
    _, model_type, config = MODELS["gpt2"]
    with open_on_transformers(save_tiny_model(tmp_path, model_type, dtype, **config)) as engine:
        for name in ("lm_head", "transformer.h.0.mlp.c_fc"):
            ours, theirs = (
                model.get_submodule(name) for model in (engine.runner.model.module, load_reference(tmp_path))
            )
            assert type(ours) is not type(theirs)
            assert ours.weight.equal(theirs.weight)


def test_a_slow_step_reports_progress_layer_by_layer(tmp_path):
    with open_on_transformers(save_tiny_model(tmp_path, "llama")) as engine:
        reported, layers = threading.Event(), engine.runner.model.module.model.layers
        # The second layer goes on only once the first has been reported.
        layers[0].register_forward_pre_hook(lambda *_: time.sleep(0.1))
        layers[1].register_forward_pre_hook(lambda *_: reported.wait(30) and None)
        engine.add(GenerationRequest(prompt_ids=[5], max_new_tokens=1))
        engine.launch()
        assert engine.collect(reported.set)
    assert reported.is_set()
