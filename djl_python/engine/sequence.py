"""A sequence of tokens being extended, and the part of it that one step computes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from djl_python.engine.kernels.memory import Floats, Integers, round_up
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.weights.lora import Lora
from protocol.wire.generation import FinishReason, GenerationRequest


class Constraint(Protocol):
    """Says which tokens may come next. It allows an end only through EOS."""

    allows_text: bool  # it leaves the answer free but for parts, so an EOS can be ignored

    @property
    def is_complete(self) -> bool:
        """Nothing but EOS may follow."""

    @property
    def error(self) -> str: ...

    def allowed(self, drafts: tuple[int, ...] = ()) -> bytes:
        """A bit for each token that may follow `drafts`, lowest first. All are clear after an error."""

    def count_allowed(self, drafts: list[int]) -> int:
        """How many of these may come next, and be given to `allowed`."""

    def advance(self, token: int) -> None: ...

    def copy(self) -> Self: ...


class ImageEmbeddings(NamedTuple):
    """An image in a prompt, as the embeddings that stand in for those of its tokens."""

    digest: bytes
    positions: Integers  # rising
    embeddings: Floats  # one for each position, and after it any features of a `DeepStack`
    is_bidirectional: bool = False  # the tokens of each run of positions all see one another
    columns: int = 0  # for M-RoPE: the tokens in each of its rows

    @property
    def runs(self) -> list[range]:
        parts = np.split(self.positions, np.flatnonzero(np.diff(self.positions) > 1) + 1)
        return [range(part[0], part[-1] + 1) for part in parts]


class EncodedSource(NamedTuple):
    """What an encoder-decoder model's encoder made of a text or a sound.

    It takes the first positions of a sequence, in whole blocks. Computing those is writing the keys and values of
    cross-attention. So it is scheduled, cached and preempted like any prompt.
    """

    digest: bytes
    ids: list[int]  # of a text, in which draft tokens are looked up
    states: Floats
    # If given, the runner adds the cross-attention queries, `[layers, width]`, that led to each token of the answer.
    queries: dict[int, Floats] | None = None

    @property
    def tokens(self) -> list[int]:
        return self.ids + [0] * (round_up(len(self.states), BLOCK_TOKENS) - len(self.ids))


# Changes a row of logits in place. It also gets the answer so far.
LogitsProcessor = Callable[[Floats, list[int]], None]


class NamedTokens:
    """Those that a request ends at or biases. They may be many, so all its sequences and steps share them."""

    def __init__(self, ending_ids: frozenset[int], biases: dict[int, float]) -> None:
        self.ending_ids, self._biases = ending_ids, biases

    @cached_property
    def ending_array(self) -> Integers:
        return np.fromiter(self.ending_ids, np.int64)

    @cached_property
    def bias_arrays(self) -> tuple[Integers, Floats]:
        return np.fromiter(self._biases, np.int64), np.fromiter(self._biases.values(), np.float32)


class Window(NamedTuple):
    """A sequence's blocks in the pool of the windowed layers."""

    first: int  # how many blocks lie before them
    blocks: list[int]


@dataclass
class StateSlots:
    """A sequence's slots of recurrent state."""

    source: int = -1  # the next chunk starts from it: `own`, or a snapshot
    own: int = -1
    drafts: list[int] = field(default_factory=list)  # for the state after each draft token
    snapshots: dict[int, int] = field(default_factory=dict)  # about to be taken, by the tokens before them
    latest: bytes = b""  # the name of its latest snapshot inside the answer

    def saves(self, end: int, drafts: int) -> list[tuple[int, int]]:
        """For a chunk that ends at `end`: counts of tokens, rising, each with a slot for the state after them."""
        return sorted([*enumerate([self.own, *self.drafts[:drafts]], start=end), *self.snapshots.items()])


class TokenSequence:
    def __init__(
        self,
        request: GenerationRequest,
        index: int = 0,
        eos_ids: frozenset[int] = frozenset(),
        constraint: Constraint | None = None,
        lora: Lora | None = None,
        images: tuple[ImageEmbeddings, ...] = (),
        source: EncodedSource | None = None,
        logits_processor: LogitsProcessor | None = None,
    ) -> None:
        self.request = request
        self.index = index  # among the request's sequences
        self.source, self.logits_processor = source, logits_processor
        self.tokens = (source.tokens if source else []) + request.prompt_ids
        self.num_prompt = len(self.tokens)
        self.num_source = self.num_prompt - len(request.prompt_ids)
        self.group = request.group or id(request)
        self.rank = 0  # the scheduler's
        ignores_eos = request.ignore_eos and (not constraint or constraint.allows_text)
        ending_ids = frozenset(request.stop_ids) | (frozenset() if ignores_eos else eos_ids)
        self.named = NamedTokens(ending_ids, request.sampling.logit_bias)
        self.constraint = constraint
        self.lora = lora
        self.images = images
        self.whole_runs = [run for image in images if image.is_bidirectional for run in image.runs]
        # The request's other sequences wait here, outside the scheduler, until this one has computed the prompt.
        self.followers: list[TokenSequence] = []
        self.is_removed = False
        self._eos_ids = eos_ids

        self.is_paused = False
        self.num_computed = 0  # leading tokens whose keys and values are in the cache
        self.num_cached: int | None = None  # those that the prefix cache had, when it first got a place
        # The first position whose logits nobody has read. Logits are never cached, so reuse stops here.
        self.first_unread = 0 if request.score_prompt and index == 0 else len(self.tokens) - 1
        self.has_read_disk = False  # for its next start
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.window, self.slots = Window(0, []), StateSlots()
        self.branch_points: set[int] = set()  # counts of tokens after which another prompt went another way
        self.native_cache: Any = None  # for a runner that does not use the blocks

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.num_prompt

    @property
    def is_decoding(self) -> bool:
        return self.num_uncomputed == 1 and self.generated > 0

    def chunk_end(self, wanted: int) -> int:
        """A chunk cannot end among tokens that see one another."""
        return next((run.stop for run in self.whole_runs if run.start < wanted < run.stop), wanted)

    def sibling(self, index: int) -> "TokenSequence":
        """Another answer to the request of this one, which has not begun."""
        other = copy.copy(self)
        other.index, other.tokens, other.first_unread = index, list(self.tokens), len(self.tokens) - 1
        other.constraint = self.constraint.copy() if self.constraint else None
        other.followers, other.blocks, other.block_hashes = [], [], []
        other.window, other.slots, other.branch_points = Window(0, []), StateSlots(), set()
        return other

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        if token in self.named.ending_ids:
            return "eos_token" if token in self._eos_ids else "stop_sequence"
        if self.constraint:
            self.constraint.advance(token)
        return "length" if self.generated >= self.request.max_new_tokens else None

    def skip_to(self, position: int) -> None:
        """Another worker has reported the tokens before `position`. Their logits need not be read again."""
        self.first_unread = max(self.first_unread, position - 1)


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` to `end` of a sequence. Those from `first_logit` on yield a row of logits."""

    sequence: TokenSequence
    start: int
    end: int
    first_logit: int
    draft_tokens: tuple[int, ...] = ()  # of the tokens after `end`, computed along
    room: int = 0  # for draft tokens that the executor is to add
    is_accepted_draft: bool = False  # then it was computed as part of the chunk before

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.tokens[self.start : self.end], *self.draft_tokens]

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.draft_tokens)

    @property
    def logit_positions(self) -> range:
        return range(self.first_logit, self.end + len(self.draft_tokens))
