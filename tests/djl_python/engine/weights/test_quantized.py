"""Quantized safetensors checkpoints. Their weights are compared with what each format's own library makes of them."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from djl_python.builtin.preview import preview
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.quantization_config import read_quantization
from djl_python.engine.weights.quantized import join_layers
from protocol.errors import LoadError
from tests.djl_python.engine import test_families
from tests.djl_python.engine.families import randomize_all, tiny_config
from tests.djl_python.engine.models import assert_stays_near, open_engine
from tests.djl_python.engine.products import assert_multiplies, pack_rows, unpack

GROUP = 64
SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 20}  # the output projection's last group is short


def scales_for(*shape, levels=16):
    return (torch.rand(shape) + 1) * (0.5 / levels)


def to_words(codes, bits):
    """Along the last axis, with the first code lowest."""
    shifted = codes.reshape(*codes.shape[:-1], -1, 32 // bits).long() << torch.arange(0, 32, bits)
    return shifted.sum(-1).to(torch.int32)


def awq(weight):
    (outputs, depth), groups = weight.shape, -(-weight.shape[1] // GROUP)
    words, zeros = (torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32) for rows in (depth, groups))
    scales = scales_for(groups, outputs, levels=32).half()
    codes, points = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(words, zeros, 4), 4)
    of_input = torch.arange(depth) // GROUP
    levels = (codes & 15).int() - (points & 15)[of_input]
    return {"qweight": words, "qzeros": zeros, "scales": scales}, (levels * scales[of_input].float()).T


def gptq(bits=4, is_symmetric=False, has_act_order=False, is_v2=False):
    def quantize(weight):
        (outputs, depth), groups = weight.shape, -(-weight.shape[1] // GROUP)
        codes, scales = (
            torch.randint(2**bits, (depth, outputs)),
            scales_for(groups, outputs, levels=2 ** (bits + 1)).half(),
        )
        points = (
            torch.full((groups, outputs), 2 ** (bits - 1))
            if is_symmetric
            else torch.randint(2**bits, (groups, outputs))
        )
        order = (
            torch.randperm(depth, generator=torch.Generator().manual_seed(0)) if has_act_order else torch.arange(depth)
        )
        of_input, zeros = order // GROUP, to_words(points, bits)
        zeros -= 0 if is_v2 else to_words(torch.ones_like(points), bits)  # a zero of 0 borrows from its neighbour
        stored = {"qweight": to_words(codes.T, bits).T, "qzeros": zeros, "scales": scales, "g_idx": of_input.int()}
        return stored, ((codes - points[of_input]) * scales[of_input].float()).T

    settings = {
        "bits": bits,
        "sym": is_symmetric,
        "desc_act": has_act_order,
        "checkpoint_format": "gptq" + "_v2" * is_v2,
    }
    return quantize, {"quant_method": "gptq", "group_size": GROUP, **settings}


def compressed(layout, **arguments):
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    compressor, weights = BaseCompressor.get_value_from_registry(layout), scheme.weights

    def quantize(weight):
        outputs, depth = weight.shape
        shapes = {"tensor": (1,), "channel": (outputs, 1), "group": (outputs, depth // GROUP)}
        shape = shapes.get(weights.strategy) or (-(-outputs // 32), -(-depth // GROUP))
        scales = scales_for(*shape, levels=2**weights.num_bits).bfloat16()
        given = {"weight": weight.float(), "weight_scale": scales.float()}
        given |= {} if weights.symmetric else {"weight_zero_point": torch.randint(-3, 4, shape, dtype=torch.int8)}
        stored = compressor.compress(given, scheme)
        expected = compressor.decompress(stored, scheme)["weight"]
        return stored | {"weight_scale": scales, "input_scale": torch.ones(1)}, expected

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return quantize, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def block_fp8(weight):
    scales, codes = scales_for(*(-(-size // GROUP) for size in weight.shape)), (20 * weight).to(torch.float8_e4m3fn)
    codes.view(torch.uint8)[0, :16] = torch.arange(16)  # subnormal ones too
    spread = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[: weight.shape[0], : weight.shape[1]]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


GROUPED = {"strategy": "group", "group_size": GROUP}
FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}),
    "gptq with act-order": gptq(has_act_order=True),
    "gptq, symmetric": gptq(is_symmetric=True),
    "gptq_v2 at 8 bits": gptq(8, is_v2=True),
    "W4A16": compressed("pack-quantized", num_bits=4, **GROUPED),
    "W4A16 with zero points": compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPED),
    "W8A16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "W8A8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "FP8 by tensor": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "FP8 by channel": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "FP8 by block": (block_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
}
USUAL = "gptq with act-order", "W8A8", "FP8 by block"  # to run. The others differ from these only in how they are read.


def save_both(folder, kind, name="qwen2"):
    """A quantized checkpoint, and the same weights in float32."""
    (quantize, settings), sizes = FORMATS[kind], SIZES | ({"head_dim": 32} if kind.startswith("W4") else {})
    sizes |= {"head_dim": None} if name == "deepseek_v3" else {}
    sizes |= {"moe_intermediate_size": 64} if name == "qwen3_moe" else {}
    randomize_all(transformers.AutoModelForCausalLM.from_config(tiny_config(name, **sizes))).save_pretrained(
        folder / "wide"
    )
    stored, wide = {}, safetensors.torch.load_file(folder / "wide" / "model.safetensors")
    for key, tensor in wide.items():
        own = {"": tensor}
        if key.endswith("_proj.weight"):
            own, wide[key] = quantize(tensor)
        stored |= {key.removesuffix("weight") + part if part else key: each for part, each in own.items()}
    return save_tensors(folder, stored, wide, settings)


def save_tensors(folder, stored, wide, settings):
    shutil.copytree(folder / "wide", folder / "small")
    for name, tensors in (("small", stored), ("wide", wide)):
        safetensors.torch.save_file({key: each.contiguous() for key, each in tensors.items()}, folder / name / "new")
        (folder / name / "new").rename(folder / name / "model.safetensors")
    edit(folder / "small", settings)
    return folder / "small", folder / "wide"


def edit(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def read_weights(folder):
    checkpoint = Checkpoint(folder)
    return join_layers(checkpoint.tensors, read_quantization(checkpoint.config))


@pytest.mark.parametrize("kind", FORMATS)
def test_the_weights_keep_their_exact_values(tmp_path, kind):
    small, wide = save_both(tmp_path, kind)
    found, expected = read_weights(small), Checkpoint(wide).tensors
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name].floats(), tensor.floats(), name)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in USUAL else pytest.mark.thorough) for kind in FORMATS]
)
def test_a_checkpoint_gives_what_its_weights_do_in_float32(tmp_path, kind, caplog):
    name = "qwen3_moe" if kind.startswith("gptq") else "deepseek_v3" if kind == "FP8 by block" else "qwen2"
    assert_stays_near(*save_both(tmp_path, kind, name))
    assert not [record.message for record in caplog.records if record.name.startswith("djl_python")]


@pytest.mark.parametrize("kind", ["awq", "FP8 by block"])
def test_the_kernels_read_exactly_those_weights(tmp_path, kind):
    weight = read_weights(save_both(tmp_path, kind)[0])["model.layers.0.self_attn.o_proj.weight"].rows(3, 50)
    packed = pack_rows(weight.form, weight.read(slice(None)), weight.shape)
    np.testing.assert_array_equal(unpack(packed, weight.shape), weight.floats())
    assert_multiplies(packed, weight.floats())


@pytest.mark.parametrize("kind", ["gptq with act-order", pytest.param("FP8 by block", marks=pytest.mark.thorough)])
def test_the_same_bits_whatever_the_scheduler_does(tmp_path, kind):
    test_families.test_the_same_bits_whatever_the_scheduler_does(save_both(tmp_path, kind)[0], "")


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    config = tiny_config("gpt_oss", hidden_size=64, intermediate_size=96)
    randomize_all(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "wide")
    stored = dict(wide := safetensors.torch.load_file(tmp_path / "wide" / "model.safetensors"))
    for name in (stacks := [name for name in wide if name.endswith("_proj")]):
        count, depth, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (count, outputs, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folders = save_tensors(tmp_path, stored, wide, {"quant_method": "mxfp4"})
    np.testing.assert_array_equal(read_weights(folders[0])[stacks[0]].floats(), wide[stacks[0]].transpose(1, 2))
    assert_stays_near(*folders)


def test_settings_in_a_file_of_their_own_and_the_options_of_djl(tmp_path):
    small, wide = save_both(tmp_path, "awq")
    (edit(small, None) / "quant_config.json").write_text('{"zero_point": true, "q_group_size": 64, "w_bit": 4}')
    shutil.copy(small / "quant_config.json", wide)  # where it means nothing
    with open_engine(small, quantize="AWQ") as engine:
        assert engine.runner.name == "CPU kernels"
    for folder, stated, cause in ((small, "gptq", "is quantized by awq"), (wide, "awq", "is not quantized")):
        with pytest.raises(LoadError, match=f"option.quantize='{stated}' cannot be honoured: this model {cause}"):
            open_engine(folder, quantize=stated)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (FORMATS["awq"][1] | {"version": "gemv"}, "version='gemv'"),
        (FORMATS["awq"][1] | {"group_size": 16}, "group_size=16"),
        (gptq()[1] | {"bits": 3}, "bits=3"),
        (gptq()[1] | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (FORMATS["W4A16"][1] | {"transform_config": {"config_groups": {}}}, "transform_config="),
        (FORMATS["W4A16"][1] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format='sparse-24-bitmask'"),
        (FORMATS["W4A16"][1] | {"config_groups": 3}, "cannot read this quantization_config"),
        ({"quant_method": "bitsandbytes"}, "Without the package bitsandbytes.*quant_method='bitsandbytes'"),
    ],
)
def test_check_and_a_load_refuse_the_same_layouts(tmp_path, settings, cause):
    tiny_config("llama").save_pretrained(tmp_path)
    options = (
        {"runner": "kernels"} if settings["quant_method"] == "compressed-tensors" else {}
    )  # the tests have its package
    with pytest.raises(LoadError, match=cause) as refusal:
        open_engine(edit(tmp_path, settings), **options)
    assert preview(tmp_path, options)["findings"] == [("error", str(refusal.value))]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qzeros", lambda zeros: zeros[:1]),
        ("g_idx", lambda groups: groups * 9),
        ("scales", lambda scales: scales * torch.inf),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, change):
    small, _ = save_both(tmp_path, "gptq with act-order")
    stored, key = safetensors.torch.load_file(small / "model.safetensors"), f"model.layers.1.mlp.up_proj.{name}"
    safetensors.torch.save_file(
        {each: tensor.clone() for each, tensor in stored.items()} | {key: change(stored[key])},
        small / "model.safetensors",
    )
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.up_proj\.(qzeros|g_idx|qweight holds NaN)"):
        open_engine(small)
