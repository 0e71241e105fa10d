"""The step loop: schedule, run the model, sample, record."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain
from typing import NamedTuple

from djl_python.engine.kernels.team import Team
from djl_python.engine.lora import Lora
from djl_python.engine.pacing import Pacer
from djl_python.engine.runners.base import Runner
from djl_python.engine.sampler import Pick, Row, Sampler
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk, Constraint, Picture, Sequence
from djl_python.engine.speculation import Speculator
from protocol.generation import FinishReason, GenerationRequest, ModelLimits
from protocol.settings import Options

_SECONDS_BETWEEN_PROGRESS = 0.2


class Result(NamedTuple):
    """One token of a sequence. With no pick, the logits were NaN or all masked, and the sequence is gone."""

    sequence: Sequence
    pick: Pick | None
    in_prompt: bool = False
    finish_reason: FinishReason | None = None


class Engine:
    """A step computes in the background between `launch` and `collect`, while its caller passes on the last results."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        team: Team,
        limits: ModelLimits,
        eos_ids: frozenset[int],
        options: Options,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.limits = limits
        self.eos_ids = eos_ids
        self.team = team
        self.speculator = Speculator(scheduler, options.max_speculative_tokens if runner.shares_blocks else 0)
        self._pacer = Pacer(options.step_seconds)
        self._sampler = Sampler(limits.vocab_size, team)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._in_flight: Future[list[Pick | None]] | None = None
        self._chunks: list[Chunk] = []
        self._rows: list[Row] = []
        self._removed: list[Sequence] = []

    @property
    def is_idle(self) -> bool:
        return all(sequence.is_paused for sequence in chain(self.scheduler.running, self.scheduler.waiting))

    def add(
        self,
        request: GenerationRequest,
        constraint: Constraint | None = None,
        shares_prefill: bool = True,
        lora: Lora | None = None,
        pictures: tuple[Picture, ...] = (),
        eos_ids: frozenset[int] | None = None,
    ) -> list[Sequence]:
        """Without `shares_prefill` the sequences may be given different tokens before the next step."""
        self.limits.check(request)
        sequences = [
            Sequence(request, index, eos_ids or self.eos_ids, constraint.copy() if constraint else None, lora, pictures)
            for index in range(request.sequences)
        ]
        if shares_prefill:
            sequences[0].followers = sequences[1:]
        for sequence in sequences[:1] if shares_prefill else sequences:
            self.scheduler.add(sequence)
        return sequences

    def remove(self, sequence: Sequence) -> None:
        """End a sequence early. A step in flight is still using its blocks, so they are freed on `collect`."""
        sequence.is_removed = True
        if self._in_flight:
            self._removed.append(sequence)
        else:
            self._release(sequence)

    def launch(self) -> None:
        if not self._in_flight and (chunks := self.scheduler.schedule(self._pacer.token_limit(self.scheduler))):
            chunks.sort(key=lambda chunk: id(chunk.sequence.lora))  # neighbours share a pass over an adapter
            self._chunks, self._rows = self.speculator.extend(chunks), []
            places = [(chunk, position + 1) for chunk in self._chunks for position in chunk.logit_positions]
            for source, (chunk, position) in enumerate(places):
                self._rows.append(row := Row(chunk.sequence, position, source, chunk.guesses[: position - chunk.end]))
                if not row.in_prompt:
                    self._rows += [Row(follower, position, source) for follower in chunk.sequence.followers]
            self._in_flight = self._thread.submit(self._compute, len(places))

    def collect(self, on_progress: Callable[[], None] = lambda: None) -> list[Result]:
        """Wait for the step in flight, if there is one. A long step calls `on_progress` for as long as it advances."""
        if not self._in_flight:
            return []
        try:
            progress = self.runner.progress
            while wait([self._in_flight], _SECONDS_BETWEEN_PROGRESS).not_done:
                if progress != (progress := self.runner.progress):
                    on_progress()
            picks = self._in_flight.result()
            for chunk in self._chunks:
                self.scheduler.complete(chunk)
            results = [self._record(row, pick) for row, pick in zip(self._rows, picks, strict=True) if row.holds]
            for chunk in self._chunks:
                if chunk.sequence.followers and chunk.end == len(chunk.sequence.request.prompt_ids):
                    self._fork(chunk.sequence)
            return results
        finally:
            self._in_flight = None
            while self._removed:
                self._release(self._removed.pop())

    def step(self) -> list[Result]:
        self.launch()
        return self.collect()

    def close(self) -> None:
        self._thread.shutdown()
        self.team.close()

    def _compute(self, logit_rows: int) -> list[Pick | None]:
        start = time.perf_counter()
        self.runner.forward(self._chunks, self._sampler.logits_buffer(logit_rows))
        picks = self._sampler.sample(self._rows)
        self._pacer.record(self._chunks, time.perf_counter() - start)
        return picks

    def _release(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        for block in self.scheduler.pool.trim():
            self.runner.give_back(block)

    def _fork(self, leader: Sequence) -> None:
        while leader.followers:
            follower = leader.followers.pop()
            follower.skip_to(len(follower.tokens))
            if not follower.is_removed and self.scheduler.fork(leader, follower):
                self.runner.fork(leader, follower)

    def _record(self, row: Row, pick: Pick | None) -> Result:
        if row.guesses:
            self.speculator.accepted += 1
            self.scheduler.complete(Chunk(row.sequence, row.position - 1, row.position, row.position - 1))
        finish_reason = row.sequence.append(pick.token) if pick and not row.in_prompt else None
        if finish_reason or not pick:
            self.remove(row.sequence)
        return Result(row.sequence, pick, row.in_prompt, finish_reason)
