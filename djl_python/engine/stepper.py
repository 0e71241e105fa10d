"""Who computes a step in the background: from chunks and rows to picks."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol, runtime_checkable

from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.base import Runner
from djl_python.engine.sampler import Pick, Row, Sampler
from djl_python.engine.sequence import Chunk


class Outcome(NamedTuple):
    picks: list[Pick | None]  # one for each row
    seconds: float


@runtime_checkable
class Stepper(Protocol):
    """A runner that samples on its own device is one. Any other gets a `HostStepper`."""

    runs_ahead: bool  # it takes `feeds`

    def prepare(self, most_sequences: int, context: int) -> None:
        """Called once, when the pool is final."""

    def submit(self, chunks: list[Chunk], rows: list[Row], feeds: list[int] | None = None) -> Future[Outcome]:
        """With `feeds`, each chunk is one token that nobody has read yet: that pick of the step before."""

    def close(self) -> None: ...


class HostStepper:
    runs_ahead = False

    def __init__(self, runner: Runner, team: Team) -> None:
        self._runner, self._sampler = runner, Sampler(runner.vocab_size, team)
        self._thread = ThreadPoolExecutor(1, "engine")

    def prepare(self, most_sequences: int, context: int) -> None:
        pass

    def submit(self, chunks: list[Chunk], rows: list[Row], feeds: list[int] | None = None) -> Future[Outcome]:
        return self._thread.submit(self._compute, chunks, rows)

    def close(self) -> None:
        self._thread.shutdown()

    def _compute(self, chunks: list[Chunk], rows: list[Row]) -> Outcome:
        start = time.perf_counter()
        self._runner.forward(chunks, self._sampler.logits_buffer(rows[-1].source + 1 if rows else 0))
        return Outcome(self._sampler.sample(rows), time.perf_counter() - start)
