"""Two ranks on the CPU, in processes of their own, against one whole model."""

import pytest

from tests.djl_python.engine.models import (
    assert_equals_generate,
    generate,
    load_reference,
    open_engine,
    random_prompts,
    save_tiny_model,
)
from tests.djl_python.engine.weights.test_lora import check_against_peft, save_four

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SPLIT = {"tensor_parallel_degree": 2, "threads": 2}


def test_each_rank_holds_half_and_adapters_are_split_alike(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", attention_bias=True, mlp_bias=True)
    with open_engine(base, **SPLIT) as engine:
        layer = engine.runner.model.module.model.layers[0]
        assert (layer.self_attn.k_proj.weight.shape, layer.mlp.down_proj.weight.shape) == ((10, 60), (60, 50))
        assert "2 ranks on the CPU" in engine.runner.name
        check_against_peft(engine, base, save_four(tmp_path, base, ["k_proj", "up_proj"]))


def test_each_stage_holds_its_layers_and_takes_its_part_of_adapters(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", num_hidden_layers=3)
    with open_engine(base, pipeline_parallel_degree=2, threads=2) as engine:
        assert [bool(list(each.parameters())) for each in engine.runner.model.module.model.layers] == [1, 0, 0]
        assert engine.runner.kv_bytes_per_token == 2 * (2 * 2 * 10 * 4)  # of the other stage, which is larger
        check_against_peft(engine, base, save_four(tmp_path, base, ["k_proj", "up_proj"]))


@pytest.mark.thorough
def test_stages_whose_tensors_are_split(tmp_path):
    requests = random_prompts(3, new_tokens=6)
    save_tiny_model(tmp_path, "gemma2", head_dim=10, sliding_window=20)
    with open_engine(tmp_path, tensor_parallel_degree=2, pipeline_parallel_degree=2, threads=4) as engine:
        assert "4 ranks on the CPU" in engine.runner.name
        assert_equals_generate(load_reference(tmp_path), requests, generate(engine, requests))


def test_one_rank_serves_a_model_with_fewer_layers_than_stages(tmp_path, caplog):
    with open_engine(save_tiny_model(tmp_path, "llama"), pipeline_parallel_degree=3, threads=3) as engine:
        assert engine.runner.name.startswith("CPU kernels")
    assert "option.pipeline_parallel_degree is 3, but one rank serves, since it has only 2 layers" in caplog.text


@pytest.mark.thorough
def test_experts_and_gathered_columns(tmp_path):
    requests = random_prompts(3, new_tokens=6)
    with open_engine(
        save_tiny_model(tmp_path, "olmoe", intermediate_size=96, num_experts=4, num_experts_per_tok=2), **SPLIT
    ) as engine:
        layer = engine.runner.model.module.model.layers[0]
        assert (layer.self_attn.q_proj.weight.shape, layer.mlp.experts.down_proj.shape) == ((30, 60), (4, 60, 48))
        assert_equals_generate(load_reference(tmp_path), requests, generate(engine, requests))


@pytest.mark.parametrize(
    ("options", "config", "reason"),
    [
        ({}, {"num_key_value_heads": 3}, "its num_key_value_heads, 3, is no multiple of 2"),
        ({"threads": 1}, {}, "it has only 1 of the cores"),
        ({"runner": "kernels"}, {}, "option.quantize or option.runner"),
    ],
)
def test_one_rank_serves_what_cannot_be_split(tmp_path, caplog, options, config, reason):
    with open_engine(save_tiny_model(tmp_path, "llama", **config), **SPLIT | options) as engine:
        assert engine.runner.name.startswith("CPU kernels")
    assert f"option.tensor_parallel_degree is 2, but one rank serves, since {reason}" in caplog.text
