"""The engine's constraint: which tokens a grammar allows next, and when a thought has used up its budget."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from protocol.chat.formats.thoughts import THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup, TurnReader
from protocol.errors import shorten
from protocol.tokenizer.tokenizer import Tokenizer

_LISTING = re.compile(r"^((at )?\d+\(\d+\): | *\d* \|.*| *\^+$)|<non-verbose/>", re.MULTILINE)


class ThoughtBudget:
    def __init__(self, tokens: int, markup: Markup, tokenizer: Tokenizer) -> None:
        self._arguments = tokens, markup, tokenizer
        self._reader, self._tokenizer = TurnReader(markup._replace(tool_format=""), {}), tokenizer
        self._closing = tokenizer.encode_continuation(THOUGHT_FORMATS[markup.thought_format].closing[0])
        self._left, self._closed = tokens, 0  # tokens of the thought, and of its closing once it is forced
        self._has_channels = THOUGHT_FORMATS[markup.thought_format].has_channels
        self._is_over = False

    @property
    def forced(self) -> list[int]:
        """What must come next, as soon as the grammar has a place for it."""
        return self._closing[self._closed :] if self._reader.is_thinking and self._left <= 0 else []

    def is_far(self, tokens: int) -> bool:
        return self._is_over or self._left > tokens

    def advance(self, token: int) -> None:
        was_thinking = self._reader.is_thinking
        self._closed = self._closed + 1 if [token] == self.forced[:1] else 0
        self._reader.push(self._tokenizer.decode([token]), token)
        self._left -= was_thinking
        self._is_over |= was_thinking and not (self._reader.is_thinking or self._has_channels)

    def fresh(self) -> "ThoughtBudget":
        return ThoughtBudget(*self._arguments)


class Matcher:
    """An answer may follow any of `branches`. In one grammar, their lexemes would get in each other's way.

    `shortcut` allows no token of its own, but lets the answer end where the branches would not.
    """

    def __init__(
        self, branches: list[LLMatcher], shortcut: LLMatcher | None, eos_ids: Sequence[int], allows_text: bool
    ) -> None:
        self.allows_text = allows_text
        self.budget: ThoughtBudget | None = None
        self._branches, self._shortcut, self._eos_ids = branches, shortcut, eos_ids
        self._mask = b""  # once it is known. Copies share it, so many answers pay for their first one once.

    @property
    def is_complete(self) -> bool:
        return all(branch.is_stopped() for branch in self._branches)

    @property
    def error(self) -> str:
        """Without the library's listing of our own wrapping."""
        error = next(filter(None, (branch.get_error() for branch in self._branches)), "")
        return shorten(" ".join(_LISTING.sub("", error).split()), 400)

    def allowed(self, drafts: tuple[int, ...] = ()) -> bytes:
        if drafts:
            return self._compute(list(drafts))
        self._mask = self._mask or self._compute([])
        forced = self.budget.forced if self.budget else []
        if forced and any(_accepts(branch, forced) for branch in self._branches):
            return (1 << forced[0]).to_bytes(len(self._mask), "little")
        return self._mask

    def count_allowed(self, drafts: list[int]) -> int:
        if self.budget and not self.budget.is_far(len(drafts)):
            return 0
        ending = next((index for index, token in enumerate(drafts) if token in self._eos_ids), len(drafts))
        return max(branch.validate_tokens(drafts[:ending]) for branch in self._branches)

    def advance(self, token: int) -> None:
        if token in self._eos_ids:  # it is being ignored
            return
        if len(self._branches) > 1:
            self._branches = [each for each in self._branches if _accepts(each, [token])] or self._branches
        for branch in self._branches:
            branch.consume_token(token)
        if self._shortcut and not self._shortcut.consume_token(token):
            self._shortcut = None
        if self.budget:
            self.budget.advance(token)
        self._mask = b""

    def copy(self) -> "Matcher":
        """Of one that has not begun."""
        branches, shortcut = (
            [each.deep_copy() for each in self._branches],
            self._shortcut and self._shortcut.deep_copy(),
        )
        other = Matcher(branches, shortcut, self._eos_ids, self.allows_text)
        other._mask, other.budget = self._mask, self.budget and self.budget.fresh()
        return other

    def _compute(self, drafts: list[int]) -> bytes:
        masks = [_mask_after(branch, drafts) for branch in self._branches if _accepts(branch, drafts)]
        if self.error:  # then the library allows EOS, which would look like success
            return bytes(len(self._branches[0].compute_bitmask()))
        may_end = self._shortcut and _accepts(self._shortcut, [*drafts, self._eos_ids[0]])
        if len(masks) == 1 and not may_end:
            return masks[0]
        union = np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks])
        for token in self._eos_ids if may_end else ():
            union[token // 8] |= 1 << token % 8
        return bytes(union)


def _accepts(branch: LLMatcher, tokens: list[int]) -> bool:
    return not tokens or branch.validate_tokens(tokens) == len(tokens)


def _mask_after(branch: LLMatcher, drafts: list[int]) -> bytes:
    if not drafts:
        return branch.compute_bitmask()
    branch.consume_tokens(drafts)
    mask = branch.compute_bitmask()
    branch.rollback(len(drafts))
    return mask
