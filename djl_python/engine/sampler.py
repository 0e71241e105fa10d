"""From rows of logits to tokens and logprobs.

The sampler keeps no state. A pick follows from the row, the sequence's tokens and (seed, position), so it is the
same in any batch and after any restart.
"""

import hashlib
import struct
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels import sampling
from djl_python.engine.kernels.memory import Floats, allocate, round_up
from djl_python.engine.kernels.team import Team
from djl_python.engine.sequence import Sequence

MIN_LOGPROB = -9999.0  # JSON has no -inf

_ROWS_AT_ONCE = 64
_MOST_TIES = 32


class Row(NamedTuple):
    sequence: Sequence
    position: int  # of the token that the logits predict
    source: int  # its row in the buffer. They rise through a step, and a prompt's first answers share one.
    guesses: tuple[int, ...] = ()  # the tokens that it assumes after the sequence's own

    @property
    def generated(self) -> int:
        return self.position - len(self.sequence.request.prompt_ids)

    @property
    def in_prompt(self) -> bool:
        return self.generated < 0

    @property
    def holds(self) -> bool:
        """Once the rows before it are recorded: its sequence goes on, and has got the tokens that were guessed."""
        tokens = self.sequence.tokens
        is_foreseen = not self.guesses or (len(tokens), tokens[-1]) == (self.position, self.guesses[-1])
        return is_foreseen and not self.sequence.is_removed

    @property
    def is_filtered(self) -> bool:
        return self.sequence.request.filtered_logprobs and not self.in_prompt


class Pick(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    logits: Floats | None = None


def uniform(seed: int, index: int, position: int) -> float:
    """The random number in [0, 1) for one position of a request's `index`-th sequence."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed % 2**64, index, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class Sampler:
    def __init__(self, vocab_size: int, team: Team) -> None:
        self._vocab_size = vocab_size
        self._team = team
        self._width = round_up(vocab_size, sampling.GROUP)
        self._logits = allocate(0, self._width)
        self._adjusted = allocate(_ROWS_AT_ONCE, self._width)
        self._masks = allocate(_ROWS_AT_ONCE, self._width // 8, dtype=np.uint8)
        self._candidates = sampling.Candidates(
            allocate(team.size, self._width, dtype=np.int64), *(allocate(team.size, self._width) for _ in range(3))
        )

    def logits_buffer(self, rows: int) -> Floats:
        """Where a runner writes its logits. Columns past the vocabulary are padding."""
        if rows > len(self._logits):
            self._logits = allocate(2 * rows, self._width)
        return self._logits[:rows]

    def sample(self, rows: list[Row]) -> list[Pick | None]:
        """Pick from the buffer, or score the given token inside a prompt. None stands for logits that are broken."""
        if rows:
            self._logits[: rows[-1].source + 1, self._vocab_size :] = -np.inf
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return [pick for start in starts for pick in self._sample_some(rows[start : start + _ROWS_AT_ONCE])]

    def _sample_some(self, rows: list[Row]) -> list[Pick | None]:
        settings = np.array([self._prepare(index, row) for index, row in enumerate(rows)], np.float64)
        tokens, normalizers = np.empty(len(rows), np.int64), np.empty(len(rows), np.float64)
        arguments = self._logits, self._adjusted, self._masks, settings, self._candidates, tokens, normalizers
        self._team.run(sampling.sample, *arguments, alone=len(rows) == 1)
        picks: list[Pick | None] = []
        for index, (row, token, normalizer) in enumerate(zip(rows, tokens.tolist(), normalizers.tolist(), strict=True)):
            scores = self._adjusted[index] if row.is_filtered else self._logits[row.source]
            picks.append(_describe(row, scores[: self._vocab_size], token, normalizer) if token >= 0 else None)
        return picks

    def _prepare(self, index: int, row: Row) -> tuple[float, ...]:
        """The kernel's settings for a row, with its adjusted logits and its mask written if it needs any."""
        if row.in_prompt:
            return row.source, 0, 0, 1, 0, 1, 0, False, False, False
        sequence, settings = row.sequence, row.sequence.request.sampling
        is_adjusted = bool(
            settings.logit_bias
            or settings.repetition_penalty != 1
            or settings.frequency_penalty
            or settings.presence_penalty
            or settings.share_penalty
            or row.generated < sequence.request.min_new_tokens
            or row.is_filtered
        )
        if is_adjusted:
            self._adjusted[index] = self._logits[row.source]
            _adjust(self._adjusted[index], row)
        if sequence.constraint:
            allowed = np.frombuffer(sequence.constraint.allowed(), np.uint8)[: self._masks.shape[1]]
            self._masks[index, : len(allowed)] = allowed
        stream = (
            (settings.seed + sequence.index, 0) if settings.seeds_each_sequence else (settings.seed, sequence.index)
        )
        filters = settings.top_k, settings.top_p, settings.min_p, settings.typical_p
        flags = is_adjusted, bool(sequence.constraint), row.is_filtered
        return row.source, settings.temperature, *filters, uniform(*stream, row.position), *flags


def _adjust(scores: Floats, row: Row) -> None:
    sequence, settings = row.sequence, row.sequence.request.sampling
    tokens = [*sequence.tokens, *row.guesses] if row.guesses else sequence.tokens
    must_end = sequence.constraint and sequence.constraint.is_complete
    if row.generated < sequence.request.min_new_tokens and not must_end:
        scores[list(sequence.ending_ids)] = -np.inf
    if settings.logit_bias:
        scores[list(settings.logit_bias)] += np.array(list(settings.logit_bias.values()), np.float32)
    if (penalty := settings.repetition_penalty) != 1:
        seen = np.array(tokens)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if row.generated and (settings.frequency_penalty or settings.presence_penalty):
        output, counts = np.unique(tokens[-row.generated :], return_counts=True)
        scores[output] -= counts * settings.frequency_penalty + settings.presence_penalty
    if settings.share_penalty:
        present, counts = np.unique(tokens, return_counts=True)
        scores[present] -= counts * (settings.share_penalty / len(tokens))


def _describe(row: Row, logits: Floats, picked: int, normalizer: float) -> Pick:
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
    token = row.sequence.tokens[row.position] if row.in_prompt else picked
    kept_logits = logits.copy() if row.sequence.request.keeps_logits else None
    return Pick(token, logprob(token), [(token, logprob(token)) for token in best], kept_logits)
