"""The models that guess. They have caches of their own, and catch up with a sequence only when they are asked."""

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.sampler import SampledToken, Sampler, SampleRow
from djl_python.engine.sequence import Chunk, StateSlots, TokenSequence, Window
from djl_python.engine.speculation import MOST_SEQUENCES

STEP_TOKENS = 128
_MOST_GUESSES = 64  # as `option.max_speculative_tokens` allows
_FIRST_TOKENS = 16  # attention leans on them, however far back they are
_STATES_KEPT = 512


@dataclass
class _Reading:
    """What a draft has read of one sequence."""

    place: int  # in the draft's caches
    own: TokenSequence  # the tokens that it read, and then its latest guesses
    sure: int = 0  # how many of those are no guesses
    end: int = 0  # the tokens that the sequence had by then
    states: list[Floats] = field(default_factory=list)  # for an MTP head: one for each uncomputed token


class DraftModel:
    """It reads only the end of a long sequence, so that its costs do not grow with the context."""

    most_tokens = 2048

    def __init__(self, runner: KernelRunner, vocab_size: int, thread_pool: ThreadPool) -> None:
        """`vocab_size` is that of the model that it drafts for. The two may be padded differently."""
        self._runner, self._shared_tokens = runner, min(vocab_size, runner.vocab_size)
        self._sampler = Sampler(max(vocab_size, runner.vocab_size), thread_pool)
        self._readings: WeakKeyDictionary[TokenSequence, _Reading] = WeakKeyDictionary()
        self._context = min(self.most_tokens, runner.context_length - _MOST_GUESSES)
        if self._context < 4 * _FIRST_TOKENS:
            raise Unsupported("the draft's context is too short")
        self._blocks = -(-(self._context + _MOST_GUESSES) // BLOCK_TOKENS)  # in a place
        if runner.window_memory:
            runner.window_memory.reserve(MOST_SEQUENCES * self._blocks)
        if runner.state_memory:
            runner.state_memory.reserve(2 * MOST_SEQUENCES)
        runner.reserve(MOST_SEQUENCES * self._blocks)

    def before_step(self, chunks: list[Chunk]) -> None:
        return

    def after_step(self, chunks: list[Chunk]) -> None:
        return

    def catch_up(self, sequences: list[TokenSequence]) -> list[TokenSequence]:
        """Compute all of their tokens but the last few. Returns those for which it can guess."""
        ready = []
        for sequence in sequences:
            reading = self._readings.get(sequence) or self._make_place(sequence, sequences)
            own = reading.own
            own.num_computed, own.slots = reading.sure, StateSlots(2 * reading.place, 2 * reading.place)
            del own.tokens[reading.sure :]
            if self._read(sequence, reading):
                while (early := own.num_uncomputed - STEP_TOKENS // MOST_SEQUENCES) > 0:
                    end = own.num_computed + min(early, STEP_TOKENS)
                    self._forward([(reading, end, end)], self._sampler.logits_buffer(0))
                reading.sure, reading.end = len(own.tokens), len(sequence.tokens)
                ready.append(sequence)
        return ready

    def guess(self, rows: list[SampleRow]) -> list[SampledToken | None]:
        """The first call follows `catch_up`. In each later one, a row has one more draft token."""
        readings = [self._readings[row.sequence] for row in rows]
        for row, reading in zip(rows, readings, strict=True):
            if row.draft_tokens:  # a recurrent state that holds a guess goes to the place's second slot
                reading.own.tokens.append(row.draft_tokens[-1])
                reading.own.slots = StateSlots(reading.own.slots.own, 2 * reading.place + 1)
        logits = self._sampler.logits_buffer(len(rows))
        self._forward([(each, len(each.own.tokens), len(each.own.tokens) - 1) for each in readings], logits)
        logits[:, self._shared_tokens :] = -np.inf
        return self._sampler.sample(rows)

    def _make_place(self, sequence: TokenSequence, wanted: list[TokenSequence]) -> _Reading:
        held = dict(self._readings)
        if len(held) == MOST_SEQUENCES:
            leaving = max((each for each in held if each not in wanted), key=lambda each: each.is_removed)
            del held[leaving], self._readings[leaving]
        place = min(set(range(MOST_SEQUENCES)) - {each.place for each in held.values()})
        own = TokenSequence(sequence.request)
        own.blocks = list(range(place * self._blocks, (place + 1) * self._blocks))
        own.window = Window(0, own.blocks)
        self._readings[sequence] = _Reading(place, own)
        return self._readings[sequence]

    def _read(self, sequence: TokenSequence, reading: _Reading) -> bool:
        """Give the draft the tokens that are new to it, or begin again."""
        tokens, own, half = sequence.tokens, reading.own, self._context // 2
        if 0 < len(tokens) - reading.end <= min(half, self._context - reading.sure):
            new = tokens[reading.end :]
        else:
            own.tokens, own.num_computed = [], 0
            new = tokens[:_FIRST_TOKENS] + tokens[max(_FIRST_TOKENS, len(tokens) - half) :]
        own.tokens += (token if token < self._shared_tokens else 0 for token in new)
        return True

    def _forward(self, parts: list[tuple[_Reading, int, int]], logits: Floats) -> None:
        """A part has the end of its tokens, and the first of them that yields logits."""
        self._runner.forward([Chunk(each.own, each.own.num_computed, end, first) for each, end, first in parts], logits)
        for reading, end, _ in parts:
            reading.own.num_computed = end


class MtpHead(DraftModel):
    """It reads each token with the model's state before it. Those are noted only while the batch is small."""

    most_tokens = 8192

    def __init__(self, runner: KernelRunner, model: KernelRunner, thread_pool: ThreadPool) -> None:
        super().__init__(runner, model.vocab_size, thread_pool)
        runner.keeps_states = True
        self._model = model
        # The states that it has not read yet, and the position after the last.
        self._noted: WeakKeyDictionary[TokenSequence, tuple[deque[Floats], int]] = WeakKeyDictionary()

    def before_step(self, chunks: list[Chunk]) -> None:
        near_end = any(len(chunk.sequence.tokens) - chunk.end < _STATES_KEPT for chunk in chunks)
        self._model.keeps_states = near_end and len(chunks) <= MOST_SEQUENCES

    def after_step(self, chunks: list[Chunk]) -> None:
        row = 0
        for chunk in chunks if self._model.keeps_states else ():
            states = self._noted_before(chunk.sequence, chunk.start)
            states += map(np.copy, self._model.lowered.states[row : (row := row + chunk.rows)])
            self._noted[chunk.sequence] = states, chunk.start + chunk.rows

    def _noted_before(self, sequence: TokenSequence, position: int) -> deque[Floats]:
        """Takes the run of states that ends there. Later ones were those of wrong guesses."""
        states, end = self._noted.pop(sequence, (deque(maxlen=_STATES_KEPT), 0))
        for _ in range(min(end - position, len(states)) if end >= position else len(states)):
            states.pop()
        return states

    def _read(self, sequence: TokenSequence, reading: _Reading) -> bool:
        tokens, own = sequence.tokens, reading.own
        reading.states = list(self._noted_before(sequence, len(tokens) - 1))[-self._context :]
        if reading.end + len(reading.states) != len(tokens) or reading.sure + len(reading.states) > self._context:
            own.tokens, own.num_computed, reading.sure = [], 0, 0
        own.tokens += tokens[len(tokens) - len(reading.states) :]
        return bool(reading.states)

    def _forward(self, parts: list[tuple[_Reading, int, int]], logits: Floats) -> None:
        counts, lowered = [end - reading.own.num_computed for reading, end, _ in parts], self._runner.lowered
        given = [state for (each, *_), count in zip(parts, counts, strict=True) for state in each.states[:count]]
        lowered.given_states[: len(given)] = given
        super()._forward(parts, logits)
        for (reading, *_), count, end in zip(parts, counts, np.cumsum(counts), strict=True):
            reading.states = reading.states[count:] or [lowered.states[end - 1].copy()]  # a guess follows its own
