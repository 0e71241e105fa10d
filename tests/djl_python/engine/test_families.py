"""Every family on the kernels: against transformers, and against itself under all that a scheduler may do."""

import itertools
import json
import random
import re
import shutil

import pytest
import torch
import transformers

from djl_python.engine.models import families
from djl_python.engine.weights.peft import PeftAdapter
from protocol.errors import LoadError
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest, Sampling
from tests.adapters import save_adapter, with_peft
from tests.djl_python.engine.families import FAMILIES, family_folder, randomize_all, tiny_config
from tests.djl_python.engine.models import (
    assert_agrees_with_transformers,
    assert_stays_near,
    fill_caches_with_nan,
    generate,
    greedy,
    load_reference,
    open_engine,
)
from tests.djl_python.engine.runners.test_agreement import PROMPTS
from tests.support import GPT2, GRANITE, GRANITE_EXPERTS, SMOL_3B, model_folder

TOLERANCE = 0.001
# One of each kind of layer. The rest are thorough.
AT_INT8 = "gpt2", "olmo3", "gpt_oss", "lfm2", "qwen3_next", "nemotron_h-latent", "gemma4_text", "deepseek_v3"
# PEFT refuses these modules, or takes their names for those of the experts.
_NOT_BY_PEFT = dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe_lite"), r"\.mlp\.")
_NOT_BY_PEFT |= dict.fromkeys(("nemotron_h", "nemotron_h-latent"), "out_proj|up_proj|down_proj")


@pytest.fixture
def folder(name, tmp_path_factory):
    return family_folder(name, tmp_path_factory.getbasetemp())


def request(seed, length, new_tokens=24, **fields):
    ids, sampling = random.Random(seed).choices(range(3, 300), k=length), Sampling(temperature=0.9, seed=seed)
    return GenerationRequest(prompt_ids=ids, max_new_tokens=new_tokens, ignore_eos=True, sampling=sampling, **fields)


def scored(length):
    return request(0, length, new_tokens=6, score_prompt=True)


@torch.inference_mode()
def largest_error(reference, asked, picks):
    """Over the prompt's tokens and the answer's."""
    ids = torch.tensor([asked.prompt_ids[:1] + [pick.token for pick in picks]])
    expected = reference(input_ids=ids[:, :-1]).logits[0].log_softmax(-1).gather(1, ids[0, 1:, None])
    return (expected[:, 0] - torch.tensor([pick.logprob for pick in picks])).abs().max()


def assert_agrees(folder, reference, length=330, **options):
    with open_engine(folder, **options) as engine:
        assert engine.runner.name == "CPU kernels"
        assert largest_error(reference, scored(length), *generate(engine, [scored(length)])) < TOLERANCE


def edited(folder, copy, drop=(), **changes):
    path = shutil.copytree(folder, copy / "edited") / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))
    return path.parent


def test_every_family_has_a_tiny_model():
    assert {name.partition("-")[0] for name in FAMILIES} == {kind for kind in families.FAMILIES if "_vl" not in kind}


@pytest.mark.parametrize("name", FAMILIES)
def test_agreement_with_transformers(folder, caplog):
    assert_agrees(folder, load_reference(folder), max_rolling_batch_prefill_tokens=100)
    assert not [record.message for record in caplog.records if record.name.startswith("djl_python")]


class Oracle:
    """Drafts the true tokens, and then a wrong one after every count of them in turn."""

    def __init__(self, truth):
        self.truth, self.counts = truth, itertools.cycle(range(5))

    def propose(self, tokens, most, least_chance):
        right = self.truth[len(tokens) :][: next(self.counts)]
        return [*right, 1, 1][:most]


@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, "") for name in FAMILIES]
    + [pytest.param(name, "int8", marks=[] if name in AT_INT8 else pytest.mark.thorough) for name in FAMILIES],
)
def test_the_same_bits_whatever_the_scheduler_does(folder, quantize):
    # Answers cross a block's end. In the longer one, a window has left its first stretch behind.
    probes = [request(1, 310), request(2, 50)]
    others = [request(10 + index, 1 + 9 * index, new_tokens=5 + index) for index in range(8)]

    def engine_with(**options):
        return open_engine(folder, runner="kernels", quantize=quantize, **{"max_speculative_tokens": 0} | options)

    with engine_with(enable_prefix_caching=False, threads=1) as engine:
        alone = [generate(engine, [probe])[0] for probe in probes]
        for engine.scheduler.step_tokens in (1, 3, 31, 33):
            assert generate(engine, probes) == alone
    truth = probes[0].prompt_ids + [pick.token for pick in alone[0]]

    def resumed(after):
        """As a replacement worker gets it. Random numbers go by position."""
        return probes[0].model_copy(update={"prompt_ids": truth[: 310 + after], "max_new_tokens": 24 - after})

    with engine_with(threads=3, kv_cache_tokens=2048, prefix_cache_tokens=2048) as engine:
        fill_caches_with_nan(engine)
        assert generate(engine, [*others[:4], *probes, *others[4:]])[4:6] == alone
        for asked, expected, in_blocks in ((probes, alone, 288 + 32), ([resumed(15)], [alone[0][15:]], 320)):
            reused = in_blocks if engine.scheduler.layer_caches else sum(len(each.prompt_ids) - 1 for each in asked)
            engine.scheduler.tokens_reused = 0
            assert (generate(engine, asked), engine.scheduler.tokens_reused) == (expected, reused)

    with engine_with(kv_cache_tokens=12 * 32) as engine:
        assert generate(engine, probes) == alone
        assert engine.scheduler.preemptions > 0

    with engine_with(max_speculative_tokens=7) as engine:
        engine.speculator._proposers[engine.add(probes[0])[0]], picks = Oracle(truth), []
        while not engine.is_idle:
            picks += [result.sampled for result in engine.step()]
        assert picks == alone[0]
        assert 10 < engine.speculator.accepted < engine.speculator.drafted
        assert generate(engine, [resumed(20)]) == [alone[0][20:]]  # from blocks and a snapshot that drafts wrote

        def samples(shares_prefill):
            picks = {each: [] for each in engine.add(request(3, 300, 4, sequences=3), None, shares_prefill)}
            while not engine.is_idle:
                for result in engine.step():
                    picks[result.sequence].append(result.sampled)
            return list(picks.values())

        assert samples(True) == samples(False)
        assert not any(each.pool.in_use for each in (engine.scheduler, *engine.scheduler.layer_caches))


@pytest.mark.parametrize("name", AT_INT8)
def test_int8_stays_near_the_stored_weights(folder):
    assert_stays_near(folder, folder, quantize="int8")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_on_every_dense_layer_agrees_with_peft(name, folder, tmp_path):
    with open_engine(folder, runner="kernels") as engine:
        targets = [module for module in engine.runner.adaptable if not re.search(_NOT_BY_PEFT.get(name, "^$"), module)]
        assert len(targets) >= 6
        adapter = save_adapter(tmp_path, folder, target_modules="|".join(targets))
        lora = PeftAdapter(adapter, engine.runner.adaptable, 16).load()
        adapted, plain = generate(engine, [scored(40)] * 2, [lora])
    assert largest_error(with_peft(folder, adapter), scored(40), adapted) < TOLERANCE
    assert largest_error(load_reference(folder), scored(40), plain) < TOLERANCE


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "lfm2_moe", "granitemoe", "nemotron_h", "gpt_neox"])
def test_tensors_under_the_names_that_transformers_uses_in_memory(folder, tmp_path):
    (reference := load_reference(folder)).save_pretrained(tmp_path, save_original_format=False)
    assert_agrees(tmp_path, reference, 40)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 60}


@pytest.mark.parametrize(
    ("kind", "name", "vision"),
    [
        ("gemma3", "gemma3_text", _VISION),
        ("gemma4", "gemma4_text", None),
        ("gemma4_unified", "gemma4_unified_text", None),
        ("mistral3", "ministral3", _VISION | {"head_dim": 8}),
        ("lfm2_vl", "lfm2", _VISION),
        ("qwen3_5", "qwen3_5_text", _QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_VISION),
    ],
)
def test_the_decoder_inside_a_vision_model(tmp_path, kind, name, vision):
    config = transformers.AutoConfig.for_model(kind, text_config=tiny_config(name).to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    randomize_all(model).eval().save_pretrained(tmp_path)
    assert_agrees(tmp_path, model, 60)


@pytest.mark.parametrize(
    ("name", "drop", "older"),
    [
        ("gemma3_text", ["layer_types"], {"sliding_window_pattern": 2, "rope_local_base_freq": 300, "rope_theta": 900}),
        ("gpt_neox", [], {"rotary_pct": 0.8, "rotary_emb_base": 300}),
        ("qwen3_next", ["layer_types"], {"full_attention_interval": 2, "rope_theta": 300}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "M*-ME"}),
        ("lfm2", ["layer_types"], {"full_attn_idxs": [1], "block_ff_dim": 101, "intermediate_size": 7}),
        ("gemma4_text", ["per_layer_config"], {"global_head_dim": 24}),
    ],
)
def test_a_config_in_its_older_spelling(name, folder, tmp_path, drop, older):
    folder = edited(folder, tmp_path, drop + ["rope_parameters"] * (name != "gemma4_text"), **older)
    assert_agrees(folder, load_reference(folder), 60)


@pytest.mark.parametrize("name", ["phi3"])
def test_longrope_takes_its_factors_from_the_configured_context(folder, tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 5, 9]}
    factors |= {"rope_theta": 1e4, "partial_rotary_factor": 0.6}
    folder = edited(folder, tmp_path, rope_parameters=factors, original_max_position_embeddings=64)
    assert_agrees(folder, load_reference(folder), 50, max_model_len=64)
    assert_agrees(folder, load_reference(folder), 100, runner="kernels")
    with open_engine(folder) as engine:  # the long factors would change the answers to short prompts
        assert engine.runner.name == "transformers, own cache"


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("granite", {"qk_layernorm": True}, "do not know qk_layernorm"),
        ("granite", {"rope_parameters": {"rope_type": "default", "twist": 2}}, "do not know rope_parameters.twist"),
        ("granite", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling 'dynamic'"),
        ("granite", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("granite", {"num_key_value_heads": 4}, "do not divide evenly"),
        ("granite", {"num_attention_heads": "6"}, "num_attention_heads='6'"),
        ("granite", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("granite", {"logits_scaling": 0}, "cannot read this config.json"),
        ("granite", {"vocab_size": 10**13}, "embed_tokens.weight of shape"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm=True"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "do not know attn_config.qk_ln"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 6}, "more chosen experts than there are"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
    ],
)
def test_an_option_that_a_family_does_not_know_is_named(folder, tmp_path, change, reason):
    with pytest.raises(LoadError, match=reason):
        open_engine(edited(folder, tmp_path, **change), runner="kernels")


@pytest.mark.parametrize(("name", "runner"), [("granite", "transformers, packed"), ("llama", "CPU kernels")])
def test_an_unknown_option_is_never_passed_over_in_silence(folder, tmp_path, caplog, runner):
    with caplog.at_level("INFO"), open_engine(edited(folder, tmp_path, novelty=1)) as engine:
        assert engine.runner.name == runner
    assert "novelty in config.json" in caplog.text


@pytest.mark.thorough
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model", [GPT2, GRANITE, GRANITE_EXPERTS, SMOL_3B])
def test_trained_weights(model):
    folder = model_folder(model)
    requests = greedy(map(Tokenizer((folder / "tokenizer.json").read_bytes()).encode, PROMPTS[2::4]), 16)
    with open_engine(folder) as engine:
        assert engine.runner.name == "CPU kernels"
        answers = generate(engine, requests)
    assert_agrees_with_transformers(folder, requests, answers)
