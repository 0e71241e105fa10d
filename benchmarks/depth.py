"""The time for one stream's token deep in a context, against what reading its weights and its KV cache would take.

    .venv/bin/python -m benchmarks.depth MODEL [OPTION=VALUE ...]

The cache is filled with zeros and not by a prompt, so any model can go to any depth. Steps and plain reads of memory
take turns. It is for dense models with tied embeddings and no windows, which read all of both in each step.
"""

import statistics

import numpy as np

from benchmarks.bandwidth import seconds
from benchmarks.comparison.limit import read_four_streams
from benchmarks.settings import for_engine, model_parser
from djl_python.engine.kernels.memory import allocate
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.sequence import Chunk, TokenSequence
from protocol.system.resources import core_budget
from protocol.wire.generation import GenerationRequest

STEPS = 21


def main():
    parser = model_parser("benchmarks.depth", __doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[1024, 8192, 32768])
    arguments, threads = parser.parse_args(), ThreadPool(core_budget())
    runner = KernelRunner.load(*for_engine(arguments), threads, lambda _: None)
    runner.reserve(max(arguments.depths) // BLOCK_TOKENS + 1)
    (data := allocate(4, 256, 2**17))[:] = 1
    logits, results = allocate(1, runner.vocab_size + 64), np.zeros(256, np.float32)
    for depth in arguments.depths:
        sequence = TokenSequence(GenerationRequest(prompt_ids=[100] * (depth + 1), max_new_tokens=1))
        sequence.blocks = list(range(depth // BLOCK_TOKENS + 1))
        for array in runner.pages.arrays:
            array[: len(sequence.blocks)] = 0
        size, pairs = runner.packed_bytes + depth * runner.kv_bytes_per_token, []
        for _ in range(STEPS):
            ours = seconds(runner.forward, [Chunk(sequence, depth, depth + 1, depth)], logits)
            least = seconds(threads.run, read_four_streams, data, results) * size / data.nbytes
            pairs.append((ours, least, least / ours))
        ours, least, share = map(statistics.median, zip(*pairs, strict=True))
        print(f"{depth} tokens deep: {1e3 * ours:.1f} ms; {size / 1e6:.0f} MB allow {1e3 * least:.1f} ms, {share:.0%}")


if __name__ == "__main__":
    main()
