"""One step: schedule, run the model, sample, record."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from itertools import chain
from typing import NamedTuple

from djl_python.engine.executor import CpuExecutor, Executor, StepOutput
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.pacing import Pacer
from djl_python.engine.runner import Runner
from djl_python.engine.sampler import SampledToken, SampleRow, list_rows
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk, Constraint, EncodedSource, ImageEmbeddings, LogitsProcessor, TokenSequence
from djl_python.engine.speculation import Speculator
from djl_python.engine.weights.lora import Lora
from protocol.config.settings import Options
from protocol.wire.generation import FinishReason, GenerationRequest, ModelLimits

_SECONDS_BETWEEN_PROGRESS = 0.2
_SECONDS_TO_WAIT_FOR_DISK = 0.02
_BLOCKS_FREED_IN_A_STEP = 64


class TokenOutput(NamedTuple):
    """One token of a sequence. If none was sampled, the logits were NaN or all masked, and the sequence is gone."""

    sequence: TokenSequence
    sampled: SampledToken | None
    in_prompt: bool = False
    finish_reason: FinishReason | None = None


class _Step(NamedTuple):
    chunks: list[Chunk]
    rows: list[SampleRow]
    output: Future[StepOutput]


class Engine:
    """A step computes in the background between `launch` and `collect`, while its caller passes on the last results."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        thread_pool: ThreadPool,
        limits: ModelLimits,
        eos_ids: frozenset[int],
        options: Options,
        drafting: CpuExecutor | None = None,
    ) -> None:
        """`drafting` is the executor to use, if there is a draft model."""
        self.runner = runner
        self.scheduler = scheduler
        self.limits = limits
        self.eos_ids = eos_ids
        self.thread_pool = thread_pool
        self._executor: Executor = (
            runner if isinstance(runner, Executor) else drafting or CpuExecutor(runner, thread_pool)
        )
        self._executor.prepare(options.max_rolling_batch_size, limits.max_model_len)
        may_draft = runner.shares_blocks and not self._executor.runs_ahead  # a draft needs the latest token
        self.speculator = Speculator(scheduler, options.max_speculative_tokens if may_draft else 0, bool(drafting))
        self._pacer = Pacer(options.step_seconds)
        self._steps: deque[_Step] = deque()  # in flight: one, and during `collect` perhaps the next
        self._removed: list[TokenSequence] = []

    @property
    def is_idle(self) -> bool:
        return all(sequence.is_paused for sequence in chain(self.scheduler.running, self.scheduler.waiting))

    def add(
        self,
        request: GenerationRequest,
        constraint: Constraint | None = None,
        shares_prefill: bool = True,
        lora: Lora | None = None,
        images: tuple[ImageEmbeddings, ...] = (),
        eos_ids: frozenset[int] | None = None,
        source: EncodedSource | None = None,
        logits_processor: LogitsProcessor | None = None,
    ) -> list[TokenSequence]:
        """Without `shares_prefill` the sequences may be given different tokens before the next step."""
        self.limits.check(request)
        eos_ids, constraint = eos_ids or self.eos_ids, constraint and constraint.copy()
        first = TokenSequence(request, 0, eos_ids, constraint, lora, images, source, logits_processor)
        sequences = [first, *map(first.sibling, range(1, request.sequences))]
        if shares_prefill:
            sequences[0].followers = sequences[1:]
        for sequence in sequences[:1] if shares_prefill else sequences:
            self.scheduler.add(sequence)
        return sequences

    def remove(self, sequence: TokenSequence) -> None:
        """End a sequence early. A step in flight is still using its blocks, so they are freed on `collect`."""
        sequence.is_removed = True
        if self._steps:
            self._removed.append(sequence)
        else:
            self.scheduler.remove(sequence)
            self._give_memory_back(0)

    def launch(self) -> None:
        if not self._steps and (chunks := self.scheduler.schedule(self._pacer.plan)):
            chunks.sort(key=lambda chunk: id(chunk.sequence.lora))  # neighbours share a pass over an adapter
            self._submit(self.speculator.extend(chunks))

    def collect(self, on_progress: Callable[[], None] = lambda: None) -> list[TokenOutput]:
        """Wait for the step in flight, if there is one. A long step calls `on_progress` for as long as it advances."""
        if not self._steps:
            if self.scheduler.disk:
                self.scheduler.disk.wait(_SECONDS_TO_WAIT_FOR_DISK)
            return []
        try:
            if self._executor.runs_ahead:
                self._run_ahead(self._steps[0])
            results = self._finish(self._steps[0], on_progress)
            self._steps.popleft()
            return results
        except BaseException:
            wait([step.output for step in self._steps])
            self._steps.clear()
            self.runner.check_device()
            raise
        finally:
            self._release_removed()

    def step(self) -> list[TokenOutput]:
        self.launch()
        return self.collect()

    def close(self) -> None:
        self._executor.close()
        if self.scheduler.disk:
            self.scheduler.disk.close()
        self.thread_pool.close()

    def _submit(self, chunks: list[Chunk], feeds: list[int] | None = None) -> None:
        rows = list_rows(chunks)
        self._steps.append(_Step(chunks, rows, self._executor.submit(chunks, rows, feeds)))

    def _run_ahead(self, step: _Step) -> None:
        """Queue the decodes that follow `step` before its tokens are read, so that a device never waits for the host.

        A sequence that ends in `step` costs one row in vain.
        """
        samples = {row.sequence: index for index, row in enumerate(step.rows) if not row.in_prompt}
        for each in chain(self.scheduler.waiting, self.scheduler.running):
            needs_host = each not in samples or each.followers or each.constraint or each.request.sampling.has_penalties
            if needs_host and not (each.is_paused or each.is_removed):
                return
        going_on = [
            each
            for each in (chunk.sequence for chunk in step.chunks)
            if not (each.is_paused or each.is_removed) and each.generated + 1 < each.request.max_new_tokens
        ]
        if going_on and all(self.scheduler.make_room(each, 1) for each in going_on):
            chunks = [Chunk(each, len(each.tokens), len(each.tokens) + 1, len(each.tokens)) for each in going_on]
            self._submit(chunks, [samples[each] for each in going_on])

    def _finish(self, step: _Step, on_progress: Callable[[], None]) -> list[TokenOutput]:
        progress = self.runner.progress
        while wait([step.output], _SECONDS_BETWEEN_PROGRESS).not_done:
            if progress != (progress := self.runner.progress):
                on_progress()
        samples, seconds, rows = step.output.result()
        rows = rows or step.rows
        self.speculator.drafted += sum(bool(row.draft_tokens) for row in rows)
        self._pacer.record(step.chunks, seconds)
        for chunk in step.chunks:
            if chunk.end <= len(chunk.sequence.tokens):  # else it ran ahead of a sequence that has ended
                self.scheduler.complete(chunk)
        results = [self._record(row, sampled) for row, sampled in zip(rows, samples, strict=True) if row.holds]
        for chunk in step.chunks:
            if chunk.sequence.followers and chunk.end == chunk.sequence.num_prompt:
                self._fork(chunk.sequence)
        return results

    def _release_removed(self) -> None:
        in_use = {chunk.sequence for step in self._steps for chunk in step.chunks} if self._removed else ()
        for sequence in reversed(self._removed):
            if sequence not in in_use:
                self.scheduler.remove(sequence)
        self._removed = [sequence for sequence in self._removed if sequence in in_use]
        self._give_memory_back(_BLOCKS_FREED_IN_A_STEP)

    def _give_memory_back(self, most_while_busy: int) -> None:
        """Freeing gigabytes at once would hold up the streams."""
        most = None if self.is_idle else most_while_busy
        for block in self.scheduler.pool.trim(most):
            self.runner.give_back(block)
        for cache in self.scheduler.layer_caches:
            for block in cache.pool.trim(most):
                cache.memory.give_back(block)

    def _fork(self, leader: TokenSequence) -> None:
        while leader.followers:
            follower = leader.followers.pop()
            follower.skip_to(len(follower.tokens))
            if not follower.is_removed and self.scheduler.fork(leader, follower, self.runner.shares_blocks):
                self.runner.fork(leader, follower)

    def _record(self, row: SampleRow, sampled: SampledToken | None) -> TokenOutput:
        if row.draft_tokens:
            self.speculator.accepted += 1
            start = row.position - 1
            self.scheduler.complete(Chunk(row.sequence, start, start + 1, start, is_accepted_draft=True))
        finish_reason = row.sequence.append(sampled.token) if sampled and not row.in_prompt else None
        if finish_reason or not sampled:
            self.remove(row.sequence)
        return TokenOutput(row.sequence, sampled, row.in_prompt, finish_reason)
