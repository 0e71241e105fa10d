"""A step that first lets the draft guess. That happens in the background too, so no reply waits for it."""

import time
from dataclasses import dataclass, field, replace

from djl_python.engine.drafting.drafts import DraftModel
from djl_python.engine.drafting.payoff import Chances, Costs, Mean
from djl_python.engine.executor import CpuExecutor, StepOutput
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runner import Runner
from djl_python.engine.sampler import SampledToken, SampleRow, list_rows
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.speculation import MOST_SEQUENCES


@dataclass
class _Guesses:
    """For one sequence. The last one may be left out of the step, and still shows how good the draft is."""

    room: int
    tokens: list[int] = field(default_factory=list)
    kinds: list[Mean] = field(default_factory=list)
    kept: int = 0
    chance: float = 1.0  # that all of them stand


class DraftingExecutor(CpuExecutor):
    def __init__(self, runner: Runner, draft: DraftModel, thread_pool: ThreadPool) -> None:
        super().__init__(runner, thread_pool)
        self._draft, self._chances = draft, Chances()
        self._costs = {count: Costs(count) for count in range(1, MOST_SEQUENCES + 1)}

    def _compute(self, chunks: list[Chunk], rows: list[SampleRow]) -> StepOutput:
        self._draft.before_step(chunks)
        if guesses := {chunk.sequence: _Guesses(chunk.room) for chunk in chunks if chunk.room}:
            passes = self._guess(guesses, costs := self._costs[len(chunks)])
            kept = {sequence: tuple(own.tokens[: own.kept]) for sequence, own in guesses.items()}
            chunks = [replace(each, draft_tokens=kept.get(each.sequence, each.draft_tokens)) for each in chunks]
            rows = list_rows(chunks)
        output = super()._compute(chunks, rows)
        self._draft.after_step(chunks)
        if guesses:
            costs.record_step(
                len(rows) - len(chunks), output.seconds, passes, self._learn(guesses, rows, output.samples)
            )
        return output._replace(rows=rows)

    def _guess(self, guesses: dict[TokenSequence, _Guesses], costs: Costs) -> int:
        """Returns the draft's passes."""
        going_on, passes = list(guesses), 0
        while going_on:
            expected = self._chances.usual.value * sum(guesses[each].chance for each in going_on)
            if not costs.is_worth_a_pass(expected, len(going_on)):
                break
            if not (going_on := going_on if passes else self._draft.catch_up(going_on)):
                break
            start, passes = time.perf_counter(), passes + 1
            samples = self._draft.guess(
                [
                    SampleRow(each, len(each.tokens) + guesses[each].kept, index, tuple(guesses[each].tokens))
                    for index, each in enumerate(going_on)
                ]
            )
            costs.record_pass(time.perf_counter() - start)
            pairs = zip(going_on, samples, strict=True)
            going_on = [each for each, sample in pairs if sample and self._add(each, guesses[each], sample, costs)]
        return passes

    def _add(self, sequence: TokenSequence, own: _Guesses, sample: SampledToken, costs: Costs) -> bool:
        """Returns whether another guess may follow."""
        own.tokens.append(sample.token)
        own.kinds.append(self._chances.kind(sequence.request.sampling.temperature > 0, sample.logprob))
        own.chance *= own.kinds[-1].value
        if sample.token in sequence.named.ending_ids or not costs.is_worth_a_row(own.chance):
            return False
        if sequence.constraint and sequence.constraint.count_allowed(own.tokens) < len(own.tokens):
            return False
        own.kept += 1
        return own.kept < own.room

    def _learn(
        self, guesses: dict[TokenSequence, _Guesses], rows: list[SampleRow], samples: list[SampledToken | None]
    ) -> int:
        """Returns how many guesses were accepted."""
        accepted, wrong = 0, set()
        for row, sample in zip(rows, samples, strict=True):
            own, index = guesses.get(row.sequence), len(row.draft_tokens)
            if own and sample and index < len(own.tokens) and row.sequence not in wrong:
                self._chances.record(own.kinds[index], stood := sample.token == own.tokens[index])
                accepted += stood and index < own.kept
                if not stood:
                    wrong.add(row.sequence)
        return accepted
