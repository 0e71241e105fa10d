"""Run the kernels for ARM under QEMU, and compare them with the references. It says nothing of their speed.

    .venv/bin/python -m benchmarks.arm [i8mm | dotprod | neon ...]

It needs Debian or Ubuntu, and `qemu-user`. It first runs the tests of the inner loops for all three vector units. Then
it runs whole models on each that is named. Numba compiles under the emulator, which takes many minutes at first.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.arm import emulator
from djl_python.engine.sampler import SampledToken
from tests.djl_python.engine.models import assert_agrees_with_transformers, greedy, save_tiny_model

TILE_TESTS = [f"tests/djl_python/engine/kernels/test_{name}.py" for name in ("tiles", "grouped_tiles")]
# The first prompt is long enough for split attention.
REQUESTS = greedy([np.random.default_rng(0).integers(301, size=length).tolist() for length in (600, 41, 1)], 16)
SIZES = {"hidden_size": 256, "intermediate_size": 300, "num_attention_heads": 4, "max_position_embeddings": 1024}
FORMS = {
    "bfloat16": {},
    "int8, with an int8 KV cache": {"quantize": "int8", "kv_cache_dtype": "int8"},
    "int4": {"quantize": "int4"},
}


def on_this_cpu(*arguments, **options):
    """In the portable form that has the width of ARM's vectors, and so the same order of sums."""
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | {"ROLLSERVE_LANES": "8"}, check=True, **options
    )


def compare(cpu, folder, name):
    asked = json.dumps([str(folder), FORMS[name] | {"threads": 5}, [each.model_dump() for each in REQUESTS]])
    call, options = ("-m", "benchmarks.arm.answers"), {"input": asked, "stdout": subprocess.PIPE, "text": True}
    unit, answers = json.loads(emulator.python(cpu, *call, **options).stdout)
    assert answers == json.loads(on_this_cpu(*call, **options).stdout)[1]
    print(f"{unit}, {name}: the bits of the portable kernels on this CPU", flush=True)
    if not FORMS[name]:
        assert_agrees_with_transformers(folder, REQUESTS, [[SampledToken(*each) for each in own] for own in answers])


if __name__ == "__main__":
    emulator.install()
    emulator.python(
        "i8mm",
        "-m",
        "pytest",
        "--noconftest",
        "-q",
        "-c",
        os.devnull,
        "-pno:cacheprovider",
        "-k",
        "NEON and multiplies",
        *TILE_TESTS,
    )
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model(Path(scratch), "llama", **SIZES)
        for cpu_name in sys.argv[1:] or emulator.CPUS:
            for form in FORMS:
                compare(cpu_name, model, form)
