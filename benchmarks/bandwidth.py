"""The share of the memory's bandwidth that a lone stream reaches, without the server around it.

    .venv/bin/python -m benchmarks.bandwidth MODEL_OR_FILE ...

A shared machine's bandwidth changes by the second, so decode steps and plain reads take turns. It is for dense models
with tied embeddings, which read all their weights in each step.
"""

import contextlib
import statistics
import sys
import time

import numpy as np

from benchmarks.comparison.limit import read_four_streams
from djl_python.engine.kernels.memory import allocate
from djl_python.engine.loading import load_engine
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import DeviceOptions, Options
from protocol.wire.generation import GenerationRequest
from tests.support import model_folder

PROMPT, STEPS = 32, 128


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(*models):
    (data := allocate(4, 256, 2**18))[:] = 1
    for model in models:
        engine = load_engine(Checkpoint(model_folder(model)), Options(max_speculative_tokens=0), DeviceOptions())
        with contextlib.closing(engine):
            engine.add(
                GenerationRequest(prompt_ids=list(range(100, 100 + PROMPT)), max_new_tokens=STEPS, ignore_eos=True)
            )
            engine.step()
            runner, pairs = engine.runner, []
            for length in range(PROMPT + 1, PROMPT + STEPS):
                ours = (runner.packed_bytes + length * runner.kv_bytes_per_token) / seconds(engine.step)
                plain = data.nbytes / seconds(
                    engine.thread_pool.run, read_four_streams, data, np.zeros(256, np.float32)
                )
                pairs.append((ours, plain, ours / plain))
        ours, plain, share = map(statistics.median, zip(*pairs, strict=True))
        print(f"{model}: {ours / 1e9:.1f} GB/s against {plain / 1e9:.1f}, {share:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
