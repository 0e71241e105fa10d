"""Every family from a GGUF file, and the promises on files that mix their types."""

import itertools
import re

import gguf
import pytest
import torch
import transformers

from djl_python.engine.weights.peft import PeftAdapter
from protocol.errors import LoadError
from tests import gguf_files
from tests.adapters import save_adapter, with_peft
from tests.djl_python.engine import test_families
from tests.djl_python.engine.divergence import compare, reference_prose
from tests.djl_python.engine.families import FAMILIES, randomize_all, tiny_config
from tests.djl_python.engine.models import assert_stays_near, generate, load_reference, open_engine
from tests.djl_python.engine.test_families import TOLERANCE, assert_agrees, largest_error, scored
from tests.djl_python.engine.weights.gguf.models import tiny_model
from tests.gguf_files import Type, widen_file
from tests.support import model_folder

# Those whose matrices are cut, joined or reordered in a way of their own. The rest are thorough.
QUANTIZED = "llama", "gpt2", "gpt_oss", "granitemoehybrid", "qwen3_next", "qwen3_5_moe_text", "deepseek_v3"


def save(name, path, type_of=lambda _: Type.F32):
    return gguf_files.write(path, *gguf_files.convert(tiny_model(name)), type_of)


def folder_of(path):
    return model_folder(str(path))


def mixing(*kinds):
    """Each tensor gets the next type, so q, k and v differ, as do gate and up."""
    kinds = itertools.cycle(kinds)
    return lambda _: next(kinds)


@pytest.mark.parametrize("name", FAMILIES)
def test_agreement_with_transformers(name, tmp_path, caplog):
    folder = folder_of(save(name, tmp_path / "model.gguf"))
    assert_agrees(folder, tiny_model(name), 150)
    assert not [record.message for record in caplog.records if record.name.startswith("djl_python")]
    assert transformers.AutoConfig.from_pretrained(folder).hidden_size == 96  # handlers are given this


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUANTIZED else pytest.mark.thorough) for name in FAMILIES]
)
def test_quantized_weights_give_what_they_do_in_float32(name, tmp_path):
    file = save(name, tmp_path / "model.gguf", mixing(Type.Q4_0, Type.Q5_1))
    assert_stays_near(folder_of(file), folder_of(widen_file(file, tmp_path / "wide.gguf")))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_floats_of_any_width_beside_quantized_weights(name, tmp_path, caplog):
    file = save(name, tmp_path / "model.gguf", mixing(Type.F16, Type.Q4_0, Type.BF16, Type.F32))
    assert_stays_near(folder_of(file), folder_of(widen_file(file, tmp_path / "wide.gguf")))
    assert "mlp.gate_proj, mix types" in caplog.text


@pytest.fixture(scope="module")
def k_quants(tmp_path_factory):
    """Experts and a delta net, with rows of whole spans."""
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256)
    config = tiny_config("qwen3_5_moe_text", **sizes, num_experts=4, linear_value_head_dim=64, head_dim=128)
    model, path = (
        randomize_all(transformers.AutoModelForCausalLM.from_config(config)),
        tmp_path_factory.mktemp("k") / "k.gguf",
    )
    return gguf_files.write(
        path, *gguf_files.convert(model), lambda name: Type.Q6_K if "down" in name or "_v" in name else Type.Q4_K
    )


def test_the_same_bits_whatever_the_scheduler_does(k_quants):
    test_families.test_the_same_bits_whatever_the_scheduler_does(folder_of(k_quants), "")


def test_the_packed_weights_are_no_larger_than_the_file(k_quants):
    with open_engine(folder_of(k_quants)) as engine:
        assert 0.9 < engine.runner.packed_bytes / k_quants.stat().st_size < 1.1


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["llama", "gpt_neox", "qwen3_5_text"])
def test_an_adapter_for_the_original_fits(name, tmp_path):
    tiny_model(name).save_pretrained(original := tmp_path / "original")
    with open_engine(folder_of(save(name, tmp_path / "model.gguf"))) as engine:
        adapter = save_adapter(tmp_path / "adapter", original, target_modules="|".join(engine.runner.adaptable))
        lora = PeftAdapter(adapter, engine.runner.adaptable, 16).load()
        assert (
            largest_error(with_peft(original, adapter), scored(40), *generate(engine, [scored(40)], [lora])) < TOLERANCE
        )
    file = save(name, tmp_path / "small.gguf", mixing(Type.Q4_0, Type.Q5_1))
    assert_stays_near(folder_of(file), folder_of(widen_file(file, tmp_path / "wide.gguf")), lora)


def test_a_type_that_is_widened_says_what_that_costs(tmp_path, caplog):
    model = randomize_all(transformers.AutoModelForCausalLM.from_config(tiny_config("llama", intermediate_size=2048)))
    file = gguf_files.write(tmp_path / "model.gguf", *gguf_files.convert(model), lambda _: Type.IQ2_S)
    assert_stays_near(folder_of(file), folder_of(widen_file(file, tmp_path / "wide.gguf")))
    assert re.search(r"IQ2_S are widened to 8 bits.* 0\.3 MB .* 0\.1 MB", caplog.text)


def test_layers_that_only_draft_are_left_out(tmp_path, caplog):
    architecture, keys, tensors = gguf_files.convert(tiny_model("glm4"))
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    keys |= {"block_count": 3, "nextn_predict_layers": 1, "novelty": 1}
    assert_agrees(
        folder_of(gguf_files.write(tmp_path / "model.gguf", architecture, keys, tensors)), tiny_model("glm4"), 20
    )
    assert [record.message for record in caplog.records] == ["model.gguf has keys that are ignored: novelty"]


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    architecture, keys, tensors = gguf_files.convert(tiny_model("llama"))
    tensors["blk.1.ffn_up.weight"] = tensors["blk.1.ffn_up.weight"] * torch.inf
    with pytest.warns(RuntimeWarning):
        file = gguf_files.write(tmp_path / "model.gguf", architecture, keys, tensors, lambda _: Type.Q4_0)
    with pytest.raises(LoadError, match=r"blk\.1\.ffn_up\.weight holds NaN or infinite"):
        open_engine(folder_of(file))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner": "transformers"}, "A GGUF file needs the CPU kernels, but"),
        ({"quantize": "awq"}, "is quantized by gguf"),
    ],
)
def test_an_option_that_does_not_go_with_gguf(k_quants, options, message):
    with pytest.raises(LoadError, match=message):
        open_engine(folder_of(k_quants), **options)


@pytest.mark.thorough
def test_rounding_the_inputs_costs_a_trained_model_little(tmp_path, smol_folder):
    architecture, keys, tensors = gguf_files.convert(load_reference(smol_folder))
    file = gguf_files.write(tmp_path / "model.gguf", architecture, keys, tensors, lambda _: Type.Q4_0)
    tensors |= {
        name: gguf.dequantize(gguf.quantize(each, Type.Q4_0), Type.Q4_0)
        for name, each in tensors.items()
        if each.ndim > 1
    }
    text = gguf_files.text_keys(smol_folder, "smollm")
    wide = folder_of(gguf_files.write(tmp_path / "wide.gguf", architecture, keys, tensors, more=text))
    (found,) = compare(wide, [(folder_of(file), {})], reference_prose()[:20_000], passages=2, length=160)
    assert 0 < found.divergence < 0.01
