"""Speculative decoding by prompt lookup: draft tokens are those that followed the same tokens earlier in the sequence.

A step with few rows waits for memory, so it can compute draft tokens almost for free. Each position is then sampled as
it would have been anyway, and a draft token is accepted only if it is that very token. So drafts change only the speed.
Where the lookup finds nothing likely, a draft model may guess instead (`drafting/`).
"""

import dataclasses
import itertools
import sys
from weakref import WeakKeyDictionary

from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk, TokenSequence

# By the length of the match, from 1: how often a draft is right in ordinary text. It counts as this many trials.
_USUAL_CHANCES = 0.15, 0.3, 0.45, 0.6, 0.7, 0.8
_USUAL_TRIALS = 4

# By the sequences in the step, from 1: the chance at which a draft pays for its row. A fuller step gets none.
_PAYING_CHANCES = 0.25, 0.4, 0.55, 0.7
MOST_SEQUENCES = len(_PAYING_CHANCES)
_BETTER_THAN_A_MODEL = 0.7  # a lookup costs nothing, so from this chance on it is preferred

_MOST_TOKENS_TO_LEARN_FROM = 16


class NgramProposer:
    """Follows one sequence. It scores its draft at every token, computed or not, so it knows when to keep quiet."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since strings are searched in C
        self._source = 0  # where the draft is
        self._matched = 0  # tokens before that which equal the latest ones
        self._hits = [chance * _USUAL_TRIALS for chance in _USUAL_CHANCES]
        self._trials = [_USUAL_TRIALS] * len(_USUAL_CHANCES)

    def propose(self, tokens: list[int], most: int, least_chance: float) -> list[int]:
        self._catch_up(tokens)
        count, chance = 0, 1.0
        while self._matched and count < most:
            kind = min(self._matched + count, len(_USUAL_CHANCES)) - 1
            if (chance := chance * self._hits[kind] / self._trials[kind]) < least_chance:
                break
            count += 1
        # A source that runs into the end is a loop.
        return list(itertools.islice(itertools.cycle(tokens[self._source : self._source + count]), count))

    def _catch_up(self, tokens: list[int]) -> None:
        unseen = "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        if len(unseen) > _MOST_TOKENS_TO_LEARN_FROM:
            self._text, unseen, self._matched = self._text + unseen[:-1], unseen[-1], 0
        for token in unseen:
            self._text += token
            is_hit = self._matched > 0 and self._text[self._source] == token
            if self._matched:
                kind = min(self._matched, len(_USUAL_CHANCES)) - 1
                self._trials[kind] += 1
                self._hits[kind] += is_hit
            if is_hit and self._matched >= len(_USUAL_CHANCES):
                self._source += 1
            else:
                self._search()

    def _search(self) -> None:
        """Take the longest match. A copy with a word changed goes on soon after where it was, so look there first."""
        start, self._matched = self._source, 0
        for length in range(1, min(len(_USUAL_CHANCES), len(self._text)) + 1):
            ending = self._text[-length:]
            found = self._text.find(ending, max(0, start + 1 - length), -1)
            if found < 0 and (found := self._text.rfind(ending, 0, -1)) < 0:
                break
            self._source, self._matched = found + length, length


class Speculator:
    def __init__(self, scheduler: Scheduler, most_drafts: int, has_model: bool = False) -> None:
        self.drafted = 0
        self.accepted = 0
        self._scheduler = scheduler
        self._most_drafts = most_drafts  # in a step
        self._has_model = has_model
        self._proposers: WeakKeyDictionary[TokenSequence, NgramProposer] = WeakKeyDictionary()

    def extend(self, chunks: list[Chunk]) -> list[Chunk]:
        """Add draft tokens to a small step that only decodes."""
        if len(chunks) > MOST_SEQUENCES or not all(chunk.sequence.is_decoding for chunk in chunks):
            return chunks
        share = min(self._most_drafts, self._scheduler.step_tokens - len(chunks)) // len(chunks)
        return [self._with_drafts(chunk, share, _PAYING_CHANCES[len(chunks) - 1]) for chunk in chunks]

    def _with_drafts(self, chunk: Chunk, share: int, least_chance: float) -> Chunk:
        sequence = chunk.sequence
        most = min(share, sequence.request.max_new_tokens - sequence.generated - 1)
        # Below the least length, a row must know whether its grammar is complete.
        if not most or (sequence.constraint and sequence.generated < sequence.request.min_new_tokens):
            return chunk
        if not (proposer := self._proposers.get(sequence)):
            proposer = self._proposers[sequence] = NgramProposer()
        if self._has_model and not proposer.propose(sequence.tokens, 1, _BETTER_THAN_A_MODEL):
            return dataclasses.replace(chunk, room=most) if self._scheduler.make_room(sequence, most) else chunk
        draft_tokens = proposer.propose(sequence.tokens, most, least_chance)
        if draft_tokens and sequence.constraint:
            del draft_tokens[sequence.constraint.count_allowed(draft_tokens) :]
        if not draft_tokens or not self._scheduler.make_room(sequence, len(draft_tokens)):
            return chunk
        return dataclasses.replace(chunk, draft_tokens=tuple(draft_tokens))
