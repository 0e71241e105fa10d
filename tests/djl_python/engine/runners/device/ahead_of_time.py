"""Compile the kernels for a GPU that is not there, with the arguments that real launches give them.

    python -m tests.djl_python.engine.runners.device.ahead_of_time 75 80 90

Prints each one's name, target and bytes of shared memory.
"""

import re
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from djl_python.engine.runners.device import triton_attention, triton_layers
from djl_python.engine.runners.device.plan import Layout
from djl_python.engine.runners.transformers.attention_interface import AttentionCall

LAUNCH = triton.JITFunction.run


def compile_in_place_of_launches(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def run(self, *arguments, **options):
        kernel = LAUNCH(self, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        print(kernel.name, re.search(r"\.target (\w+)", kernel.asm["ptx"])[1], kernel.metadata.shared)

    triton.JITFunction.run = run


def attend(is_old, dtype, heads, kv_heads, size, cap=None, sinks=None):
    call = AttentionCall(
        *(torch.zeros(1, each, 2, size, dtype=dtype) for each in (heads, kv_heads, kv_heads)), 1.0, 9, cap, sinks
    )
    layout, pages = (
        Layout._make(torch.zeros(3, dtype=torch.int64) for _ in Layout._fields),
        call.keys[0].transpose(0, 1),
    )
    triton_attention.attend(layout, pages, pages, call, triton_attention.span_rows_for(call, is_old))
    return call


def launch_each(capability):
    is_old = capability < 80
    wide, usual = (torch.float32, torch.float16) if is_old else (torch.float16, torch.bfloat16)
    attend(is_old, wide, 16, 8, 256, 50.0, torch.zeros(16, dtype=wide))  # the widest heads, with every feature
    call = attend(is_old, usual, 32, 8, 128)  # Llama-3.1-8B
    hidden = torch.zeros(1, 2, 4096, dtype=usual)
    triton_layers.rms_norm(hidden, hidden[0, 0], 1e-5)
    triton_layers.rotate(call.queries, call.keys, hidden[..., :128], hidden[..., :128])
    triton_layers.gated_silu(hidden, hidden)


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        compile_in_place_of_launches(int(capability))
        launch_each(int(capability))
