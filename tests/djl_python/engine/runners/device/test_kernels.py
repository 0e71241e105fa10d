"""Each Triton kernel against plain torch under the interpreter, and compiled for real GPUs."""

import itertools
import subprocess
import sys

import pytest
import torch
from transformers.models.llama import modeling_llama

from djl_python.engine.runners.transformers.attention_interface import AttentionCall
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("interpreter")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # the interpreter has no bfloat16
MIXED = [range(1), range(200, 201), range(37), range(63, 66)]


def layer(dtype, heads=4, kv_heads=2, key_size=16, value_size=16, window=None, cap=None, has_sinks=False):
    shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size)
    sinks = torch.linspace(-1, 4, heads, dtype=dtype) if has_sinks else None
    return AttentionCall(
        *(torch.zeros(1, count, 1, size, dtype=dtype) for count, size in shapes), 1, window, cap, sinks
    )


@DTYPES
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"heads": 2},
        {"heads": 7, "kv_heads": 1, "key_size": 10, "value_size": 10},
        {"key_size": 24, "value_size": 10},
        {"window": 21},
        {"cap": 0.5, "has_sinks": True, "window": 70},
    ],
    ids=str,
)
def test_attention_and_the_kv_write(dtype, kind):
    from djl_python.engine.runners.device.self_check import check_attention

    check_attention(layer(dtype, **kind), 16, MIXED)


def test_decodes_that_fill_a_gpu_are_not_split(monkeypatch):
    from djl_python.engine.runners.device import self_check, triton_attention

    monkeypatch.setattr(triton_attention, "FULL_GPU_PROGRAMS", 4)
    monkeypatch.setattr(triton_attention, "_combine", None)
    self_check.check_attention(layer(torch.float32, has_sinks=True), 16, [range(150, 151), range(3, 4)])


def test_the_check_sees_a_wrong_kernel(monkeypatch):
    from djl_python.engine.runners.device import self_check, triton_attention

    monkeypatch.setattr(triton_attention, "_NO_WINDOW", 100)
    with pytest.raises(AssertionError, match="not close"):
        self_check.check_attention(layer(torch.float16), 16)


@DTYPES
def test_norm_rope_and_activation(dtype):
    from djl_python.engine.runners.device import triton_layers

    def same(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 if dtype == torch.float32 else 2e-2)

    torch.manual_seed(0)
    joined = torch.randn(1, 5, 2200, dtype=dtype)  # each input is a part of one product, as in the model
    norm = modeling_llama.LlamaRMSNorm(10, eps=0.3).to(dtype).requires_grad_(False)
    norm.weight.normal_()
    for inputs in (joined[..., :10], joined[..., :30].unflatten(-1, (3, 10))):
        same(triton_layers.rms_norm(inputs, norm.weight, 0.3), norm(inputs))

    gates, ups = joined.chunk(2, -1)
    same(triton_layers.gated_silu(gates, ups), torch.nn.functional.silu(gates) * ups)

    queries, keys = joined[..., :60].unflatten(-1, (6, 10)).transpose(1, 2).split([4, 2], 1)
    angles = torch.randn(1, 5, 5, dtype=dtype).repeat(1, 1, 2)
    expected = modeling_llama.apply_rotary_pos_emb(queries, keys, angles.cos(), angles.sin())
    same(triton_layers.rotate(queries, keys, angles.cos(), angles.sin()), expected)


@pytest.mark.parametrize(
    ("target", "kilobytes"),  # of shared memory: a T4's, and an A10G's or an L4's
    [
        pytest.param("75", 64, marks=pytest.mark.thorough),
        ("80", 99),
        pytest.param("90a", 99, marks=pytest.mark.thorough),
    ],
)
def test_every_kernel_compiles_ahead_of_time(monkeypatch, target, kilobytes):
    monkeypatch.delenv("TRITON_INTERPRET")
    command = sys.executable, "-m", "tests.djl_python.engine.runners.device.ahead_of_time", target[:2]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    names, targets, shared_bytes = zip(*map(str.split, lines), strict=True)
    kernels = "_write", "_attend", "_combine", "_rms_norm", "_rotate", "_gated_silu"
    assert set(zip(names, targets, strict=True)) == set(itertools.product(kernels, [f"sm_{target}"]))
    assert max(map(int, shared_bytes)) <= kilobytes * 1024
