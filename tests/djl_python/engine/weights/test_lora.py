"""Adapters in the engine, against PEFT."""

import json
import shutil

import pytest
import torch

from djl_python.engine.weights.peft import PeftAdapter
from protocol.errors import LoadError
from tests.adapters import save_adapter, with_peft
from tests.djl_python.engine.models import (
    assert_equals_generate,
    generate,
    greedy,
    open_engine,
    random_prompts,
    save_tiny_model,
)
from tests.djl_python.engine.runners.test_architectures import MODELS, OWN_CACHE, PACKED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def load(engine, folder, max_rank=16):
    return PeftAdapter(folder, engine.runner.adaptable, max_rank).load()


def save_four(folder, base, few_targets):
    kinds = (
        {},
        {"r": 16, "use_rslora": True, "lora_alpha": 2},
        {"r": 5, "target_modules": few_targets, "layers_to_transform": [1], "is_safetensors": False},
        {"rank_pattern": {few_targets[0]: 7}, "alpha_pattern": {few_targets[-1]: 11}},
    )
    return [save_adapter(folder / str(seed), base, seed, **kind) for seed, kind in enumerate(kinds)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    base = save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")
    return base, save_four(tmp_path_factory.mktemp("adapters"), base, ["k_proj", "up_proj"])


def check_against_peft(engine, base, folders):
    requests = random_prompts(10, new_tokens=8)
    loras = [None, *(load(engine, folder) for folder in folders)]
    answers = generate(engine, requests, loras * 2)
    for index, folder in enumerate([None, *folders]):
        assert_equals_generate(with_peft(base, folder), requests[index::5], answers[index::5])
    same_prompt = generate(engine, [requests[1]] * 5, loras)
    assert len({picks[0].logprob for picks in same_prompt}) == 5


@pytest.mark.parametrize("runner", ["kernels", "packed", "device"])
def test_four_adapters_and_the_base_in_one_batch(llama, runner):
    with open_engine(llama[0], runner=runner, max_rolling_batch_prefill_tokens=100) as engine:
        check_against_peft(engine, *llama)


@pytest.mark.parametrize(
    ("name", "runner", "targets"), [("gpt2", PACKED, ["c_attn", "c_fc"]), ("bloom", OWN_CACHE, ["query_key_value"])]
)
def test_other_architectures(tmp_path, name, runner, targets):
    base = save_tiny_model(tmp_path / "base", MODELS[name][1], **MODELS[name][2])
    with open_engine(base, runner="transformers") as engine:
        assert engine.runner.name == runner
        check_against_peft(engine, base, save_four(tmp_path, base, targets))


@pytest.mark.parametrize("quantize", ["", "int8"])
def test_each_bit_is_the_same_alone_and_among_other_adapters(llama, quantize):
    requests = random_prompts(15, new_tokens=12)
    with open_engine(llama[0], quantize=quantize, enable_prefix_caching=False) as engine:
        loras = [None, *(load(engine, folder) for folder in llama[1])] * 3
        alone = [generate(engine, [request], [lora])[0] for request, lora in zip(requests, loras, strict=True)]
        assert generate(engine, requests, loras) == alone
        assert generate(engine, requests[1:2]) != alone[1:2]


def test_a_cached_prefix_never_crosses_adapters_or_their_versions(llama, tmp_path):
    (base, folders), request = llama, greedy([list(range(200))], 4)
    with open_engine(base) as engine, open_engine(base, enable_prefix_caching=False) as cold:
        for source in (folders[0], folders[1], folders[3]):
            lora = load(engine, shutil.copytree(source, tmp_path / "red", dirs_exist_ok=True))
            assert generate(engine, request, [lora]) == generate(cold, request, [lora])
        assert generate(engine, request) == generate(cold, request)
        assert engine.scheduler.tokens_reused == 0
        generate(engine, request, [load(engine, folders[0])])
        assert engine.scheduler.tokens_reused >= 192


def test_a_step_has_only_so_many_adapters_and_none_waits_for_ever(llama):
    with open_engine(llama[0]) as engine:
        red, blue, green, pinned = (load(engine, folder) for folder in llama[1])
        engine.scheduler.adapter_places, pinned.is_pinned = 2, True
        order = red, blue, green, red, None, pinned
        sequences = [engine.add(greedy([[7]], 3)[0], lora=lora)[0] for lora in order]
        steps = [sorted({sequences.index(result.sequence) for result in engine.step()}) for _ in range(6)]
    assert list(dict.fromkeys(map(tuple, steps))) == [(0, 1, 4, 5), (2, 3)]


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_what_cannot_be_served_is_named(llama, tmp_path):
    base, (good, high, *_) = llama

    def for_other_base(name, **config):
        other = save_tiny_model(tmp_path / f"{name}-base", "llama", **config)
        return save_adapter(tmp_path / name, other, target_modules=["down_proj"])

    def edited(name, **changes):
        edit_config(folder := shutil.copytree(good, tmp_path / name), **changes)
        return folder

    (cut := edited("cut") / "adapter_model.safetensors").write_bytes((good / cut.name).read_bytes()[:-9])
    (edited("pickle") / cut.name).unlink()
    torch.save({"x": shutil.Error()}, tmp_path / "pickle" / "adapter_model.bin")
    cases = {
        "does not fit this base model: .* has 101 inputs and 60 outputs.* made for": for_other_base(
            "wide", intermediate_size=64
        ),
        "does not fit .*layers.2.* is none of the decoder's": for_other_base("deep", num_hidden_layers=3),
        "does not fit .* no weights for its target model.layers.1": for_other_base("flat", num_hidden_layers=1),
        r"rank is 16; the limit is 8 \(option.max_lora_rank\)": high,
        "it sets use_dora": save_adapter(tmp_path / "dora", base, use_dora=True),
        "it sets modules_to_save": save_adapter(tmp_path / "head", base, modules_to_save=["lm_head"]),
        "embed_tokens.* only LoRA on the decoder's": save_adapter(
            tmp_path / "embed", base, target_modules=["embed_tokens"]
        ),
        "peft_type is 'IA3'": edited("ia3", peft_type="IA3"),
        "init_lora_weights changes the base": edited("pissa", init_lora_weights="pissa_niter_4"),
        "adapter_config.json: lora_alpha": edited("alpha", lora_alpha="much"),
        "cut short": cut.parent,
        "holds more than tensors": tmp_path / "pickle",
        "there is no file .*adapter_config.json": base,
    }
    with open_engine(base) as engine:
        for cause, folder in cases.items():
            with pytest.raises(LoadError, match=cause):
                load(engine, folder, max_rank=8)


def test_a_config_with_a_bom_and_crlf_is_the_same(llama, tmp_path):
    path = shutil.copytree(llama[1][0], tmp_path / "saved") / "adapter_config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n"))
    with open_engine(llama[0]) as engine:
        assert load(engine, path.parent).digest == load(engine, llama[1][0]).digest
