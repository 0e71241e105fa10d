"""An executor computes a step in the background: it runs the model, and samples."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, runtime_checkable

from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runner import Runner
from djl_python.engine.sampler import SampledToken, Sampler, SampleRow
from djl_python.engine.sequence import Chunk


class StepOutput(NamedTuple):
    samples: list[SampledToken | None]  # one for each row
    seconds: float
    rows: list[SampleRow] | None = None  # if it has added draft tokens


@runtime_checkable
class Executor(Protocol):
    """A runner that samples on its own device is one. Any other gets a `CpuExecutor`."""

    runs_ahead: bool  # it takes `feeds`

    def prepare(self, most_sequences: int, context: int) -> None:
        """Called once, when the pool is final."""
        return

    def submit(self, chunks: list[Chunk], rows: list[SampleRow], feeds: list[int] | None = None) -> Future[StepOutput]:
        """With `feeds`, each chunk is one token that nobody has read yet: that sample of the step before."""

    def close(self) -> None: ...


class CpuExecutor(Executor):
    runs_ahead = False

    def __init__(self, runner: Runner, thread_pool: ThreadPool) -> None:
        self._runner, self._sampler = runner, Sampler(runner.vocab_size, thread_pool)
        self._thread = ThreadPoolExecutor(1, "engine")

    def submit(self, chunks: list[Chunk], rows: list[SampleRow], feeds: list[int] | None = None) -> Future[StepOutput]:
        return self._thread.submit(self._compute, chunks, rows)

    def close(self) -> None:
        self._thread.shutdown()

    def _compute(self, chunks: list[Chunk], rows: list[SampleRow]) -> StepOutput:
        start = time.perf_counter()
        self._runner.forward(chunks, self._sampler.logits_buffer(rows[-1].source + 1 if rows else 0))
        return StepOutput(self._sampler.sample(rows), time.perf_counter() - start)
