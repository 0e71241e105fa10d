"""A sequence of tokens being extended, and the part of it that one step computes."""

from dataclasses import dataclass
from typing import Any

from protocol.generation import FinishReason, GenerationRequest


class Sequence:
    def __init__(self, request: GenerationRequest, index: int = 0, eos_ids: frozenset[int] = frozenset()) -> None:
        self.request = request
        self.index = index  # among the request's sequences
        self.tokens = list(request.prompt_ids)
        self.ending_ids = frozenset(request.stop_ids) | (frozenset() if request.ignore_eos else eos_ids)
        self._eos_ids = eos_ids

        self.is_paused = False
        self.computed = 0  # leading tokens whose keys and values are in the cache
        # The first position whose logits nobody has read. Logits are never cached, so reuse stops here.
        self.first_unread = 0 if request.score_prompt and index == 0 else len(self.tokens) - 1
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.native_cache: Any = None  # for a runner that does not use the blocks

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt_ids)

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.ending_ids:
            return "eos_token" if token in self._eos_ids else "stop_sequence"
        return "length" if self.generated >= self.request.max_new_tokens else None

    def skip_to(self, position: int) -> None:
        """Another worker has reported the tokens before `position`. Their logits need not be read again."""
        self.first_unread = max(self.first_unread, position - 1)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` to `end` of a sequence. Those from `first_logit` on yield a row of logits."""

    sequence: Sequence
    start: int
    end: int
    first_logit: int

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end]

    @property
    def logit_positions(self) -> range:
        return range(self.first_logit, self.end)
