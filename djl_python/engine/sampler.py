"""From rows of logits to tokens and logprobs.

The sampler keeps no state. A token follows from the row, the sequence's tokens and (seed, position), so it is the
same in any batch and after any restart.
"""

import hashlib
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels import sampling
from djl_python.engine.kernels.memory import Floats, Integers, allocate, round_up
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.sequence import Chunk, TokenSequence

MIN_LOGPROB = -9999.0  # JSON has no -inf

_ROWS_AT_ONCE = 64
_MOST_TIES = 32

Shift = tuple[Integers, NDArray[Any] | float]  # tokens, and an amount for each or for all


class Edits(NamedTuple):
    """What a request does to a row of logits, in this order."""

    before: list[Shift]  # added
    repeats: Shift  # the repetition penalty
    after: list[Shift]  # added


class SampleRow(NamedTuple):
    sequence: TokenSequence
    position: int  # of the token that the logits predict
    source: int  # its row in the buffer. They rise through a step, and a prompt's first answers share one.
    draft_tokens: tuple[int, ...] = ()  # the tokens that it assumes after the sequence's own

    @property
    def generated(self) -> int:
        return self.position - self.sequence.num_prompt

    @property
    def in_prompt(self) -> bool:
        return self.generated < 0

    @property
    def holds(self) -> bool:
        """Once the rows before it are recorded: its sequence goes on, and has accepted its draft tokens."""
        tokens = self.sequence.tokens
        is_foreseen = not self.draft_tokens or (len(tokens), tokens[-1]) == (self.position, self.draft_tokens[-1])
        return is_foreseen and not self.sequence.is_removed

    @property
    def is_filtered(self) -> bool:
        return self.sequence.request.filtered_logprobs and not self.in_prompt

    @property
    def alternatives(self) -> int:
        """The most that its sampled token may list."""
        count = self.sequence.request.top_logprobs
        return count + _MOST_TIES if count and self.is_filtered else count

    @property
    def is_adjusted(self) -> bool:
        request = self.sequence.request
        is_early = self.generated < request.min_new_tokens
        is_edited = request.sampling.logit_bias or request.sampling.has_penalties or is_early
        return bool(is_edited or self.is_filtered or self.sequence.logits_processor)

    @property
    def settings(self) -> tuple[float, ...]:
        """In the columns of `kernels.sampling`."""
        if self.in_prompt:
            return self.source, 0, 0, 1, 0, 1, 0, False, False, False
        index, asked = self.sequence.index, self.sequence.request.sampling
        stream = (asked.seed + index, 0) if asked.seeds_each_sequence else (asked.seed, index)
        filters = asked.top_k, asked.top_p, asked.min_p, asked.typical_p
        flags = self.is_adjusted, bool(self.sequence.constraint), self.is_filtered
        return self.source, asked.temperature, *filters, uniform(*stream, self.position), *flags

    def edits(self) -> Edits:
        sequence, asked = self.sequence, self.sequence.request.sampling
        tokens = sequence.tokens
        if self.draft_tokens or sequence.source:
            tokens = [*tokens[sequence.num_source :], *self.draft_tokens]
        seen = np.array(tokens if asked.repetition_penalty != 1 else [], np.int64)
        edits = Edits([], (seen, asked.repetition_penalty), [])
        must_end = sequence.constraint and sequence.constraint.is_complete
        if self.generated < sequence.request.min_new_tokens and not must_end:
            edits.before.append((sequence.named.ending_array, -np.inf))
        if asked.logit_bias:
            edits.before.append(sequence.named.bias_arrays)
        if self.generated and (asked.frequency_penalty or asked.presence_penalty):
            output, counts = np.unique(tokens[-self.generated :], return_counts=True)
            edits.after.append((output, -(counts * asked.frequency_penalty + asked.presence_penalty)))
        if asked.share_penalty:
            present, counts = np.unique(tokens, return_counts=True)
            edits.after.append((present, -counts * (asked.share_penalty / len(tokens))))
        return edits


def list_rows(chunks: list[Chunk]) -> list[SampleRow]:
    """What a step samples, or scores."""
    rows = []
    places = [(chunk, position + 1) for chunk in chunks for position in chunk.logit_positions]
    for source, (chunk, position) in enumerate(places):
        rows.append(row := SampleRow(chunk.sequence, position, source, chunk.draft_tokens[: position - chunk.end]))
        if not row.in_prompt:
            rows += [SampleRow(follower, position, source) for follower in chunk.sequence.followers]
    return rows


class SampledToken(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    logits: Floats | None = None


def uniform(seed: int, index: int, position: int) -> float:
    """The random number in [0, 1) for one position of a request's `index`-th sequence."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed % 2**64, index, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class Sampler:
    def __init__(self, vocab_size: int, thread_pool: ThreadPool) -> None:
        self._vocab_size = vocab_size
        self._thread_pool = thread_pool
        self._width = round_up(vocab_size, sampling.GROUP)
        self._logits = allocate(0, self._width)
        self._adjusted = allocate(_ROWS_AT_ONCE, self._width)
        self._masks = allocate(_ROWS_AT_ONCE, self._width // 8, dtype=np.uint8)
        kinds = np.int64, np.float32, np.float32, np.float32
        self._candidates = sampling.Candidates(*(allocate(thread_pool.size, self._width, dtype=each) for each in kinds))

    def logits_buffer(self, rows: int) -> Floats:
        """Where a runner writes its logits. Columns past the vocabulary are padding."""
        if rows > len(self._logits):
            self._logits = allocate(2 * rows, self._width)
        return self._logits[:rows]

    def sample(self, rows: list[SampleRow]) -> list[SampledToken | None]:
        """Sample from the buffer, or score the given token inside a prompt. None stands for logits that are broken."""
        if rows:
            self._logits[: rows[-1].source + 1, self._vocab_size :] = -np.inf
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return [sampled for start in starts for sampled in self._sample_some(rows[start : start + _ROWS_AT_ONCE])]

    def _sample_some(self, rows: list[SampleRow]) -> list[SampledToken | None]:
        settings = np.array([self._prepare(index, row) for index, row in enumerate(rows)], np.float64)
        tokens, normalizers = np.empty(len(rows), np.int64), np.empty(len(rows), np.float64)
        arguments = self._logits, self._adjusted, self._masks, settings, self._candidates, tokens, normalizers
        self._thread_pool.run(sampling.sample, *arguments, alone=len(rows) == 1)
        samples: list[SampledToken | None] = []
        for index, (row, token, normalizer) in enumerate(zip(rows, tokens.tolist(), normalizers.tolist(), strict=True)):
            scores = self._adjusted[index] if row.is_filtered else self._logits[row.source]
            samples.append(_describe(row, scores[: self._vocab_size], token, normalizer) if token >= 0 else None)
        return samples

    def _prepare(self, index: int, row: SampleRow) -> tuple[float, ...]:
        """The kernel's settings for a row, with its adjusted logits and its mask written if it needs any."""
        if row.is_adjusted and not row.in_prompt:
            self._adjusted[index] = self._logits[row.source]
            _adjust(self._adjusted[index], row.edits())
            if process := row.sequence.logits_processor:
                answer = [*row.sequence.tokens[row.sequence.num_prompt :], *row.draft_tokens]
                process(self._adjusted[index, : self._vocab_size], answer)
        if row.sequence.constraint and not row.in_prompt:
            allowed = np.frombuffer(row.sequence.constraint.allowed(row.draft_tokens), np.uint8)[: self._masks.shape[1]]
            self._masks[index, : len(allowed)] = allowed
        return row.settings


def _adjust(scores: Floats, edits: Edits) -> None:
    for tokens, amounts in edits.before:
        scores[tokens] += amounts
    seen, penalty = edits.repeats
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    for tokens, amounts in edits.after:
        scores[tokens] += amounts


def _describe(row: SampleRow, logits: Floats, sampled: int, normalizer: float) -> SampledToken:
    def logprob(token: int) -> float:
        return max(logits.item(token) - normalizer, MIN_LOGPROB)

    best: list[int] = []
    if count := min(row.sequence.request.top_logprobs, len(logits)):
        if row.is_filtered:  # what was ruled out is not listed, and a tie is not broken
            kept = np.flatnonzero(logits > -np.inf)
            least = np.partition(logits[kept], -count)[-count] if len(kept) > count else -np.inf
            best = [*kept[logits[kept] > least].tolist(), *kept[logits[kept] == least][: count + _MOST_TIES].tolist()]
        else:
            best = np.argpartition(logits, -count)[-count:].tolist()
        best.sort(key=lambda token: (-logits.item(token), token))
    token = row.sequence.tokens[row.position] if row.in_prompt else sampled
    kept_logits = logits.copy() if row.sequence.request.keeps_logits else None
    return SampledToken(token, logprob(token), [(token, logprob(token)) for token in best], kept_logits)
