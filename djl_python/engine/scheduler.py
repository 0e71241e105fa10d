"""One rule: a sequence has tokens known and tokens computed, and a step spends a budget on the uncomputed ones.

Chunked prefill is a prompt with more of them than the budget. A prefix cache hit starts a sequence with some computed.
Preemption makes all of them uncomputed again, and a resumed sequence starts that way. A paused one gets no budget.

Requests take turns. A sequence's rank is its place among those of its request, and a lower rank goes first for places
in the batch and for blocks. So a request with many prompts or answers gets what the others leave.
"""

from collections import deque
from collections.abc import Callable
from operator import attrgetter

from djl_python.engine.blocks import BlockPool, hash_block
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.lora import Lora

# Of the sequences that have a place, those that go into the step, and the most tokens that it should compute.
Pace = Callable[[list[TokenSequence]], tuple[list[TokenSequence], int | None]]
_RANK = attrgetter("rank")


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_sequences: int, splits_prompts: bool = True) -> None:
        self.pool = pool
        self.waiting: deque[TokenSequence] = deque()  # these hold no blocks
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        self.tokens_admitted = 0
        self.tokens_reused = 0  # of those, found in the cache
        self.step_tokens = step_tokens
        self.adapter_places = max_sequences  # for adapters in a step, besides those that are pinned
        self._max_sequences = max_sequences
        self._splits_prompts = splits_prompts

    def add(self, sequence: TokenSequence) -> None:
        """The sequence, at its longest, must fit the pool alone."""
        self.waiting.append(sequence)

    def fork(self, leader: TokenSequence, follower: TokenSequence, shares_blocks: bool = True) -> bool:
        """Start `follower` on the prompt that `leader` has computed: the same full blocks, and one of its own.

        The caller fills that one. False if there is no room, and the follower waits its turn like any other. So does
        one that the batch has no place for, if it will find the prompt in the cache: the copies would stall a step.
        """
        can_wait = shares_blocks and self.pool.cache_blocks and leader.rank + follower.index >= self._max_sequences
        shared = leader.blocks[: leader.num_computed // self.pool.block_tokens if shares_blocks else 0]
        if can_wait or (blocks := self.pool.acquire(shared, self._blocks_needed(follower) - len(shared))) is None:
            self.add(follower)
            return False
        follower.blocks, follower.num_computed = blocks, leader.num_computed
        self.running.insert(self.running.index(leader) + 1, follower)
        return True

    def remove(self, sequence: TokenSequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, pace: Pace = lambda sequences: (sequences, None)) -> list[Chunk]:
        self._grow_running(in_turn := self._rank())
        placed, token_limit = pace(self._give_places(in_turn))
        budget = min(self.step_tokens, token_limit or self.step_tokens)
        decodes = [each for each in placed if each.blocks and each.num_uncomputed == 1]
        shares = dict.fromkeys(decodes[:budget], 1)  # they go first
        if len(shares) < min(len(placed), budget):
            self._share_among_prompts(placed, budget - len(shares), shares)
        return [
            Chunk(each, each.num_computed, each.num_computed + count, each.first_unread)
            for each, count in shares.items()
        ]

    def make_room(self, sequence: TokenSequence, more_tokens: int) -> bool:
        """Give a running sequence blocks for tokens that it may get, if that costs no other sequence its own."""
        blocks = self.pool.acquire([], max(0, self._blocks_needed(sequence, more_tokens) - len(sequence.blocks)))
        sequence.blocks += blocks or []
        return blocks is not None

    def complete(self, chunk: Chunk) -> None:
        """Record that a chunk was computed."""
        sequence = chunk.sequence
        sequence.num_computed = chunk.end
        sequence.first_unread = max(sequence.first_unread, chunk.end)
        filled = self._hashes(sequence, chunk.start, chunk.end)
        for index, name in enumerate(filled, start=chunk.start // self.pool.block_tokens):
            self.pool.publish(sequence.blocks[index], name)

    def _rank(self) -> list[TokenSequence]:
        """Those that are not paused: by rank, then the running before the waiting, then by age."""
        active = [sequence for sequence in (*self.running, *self.waiting) if not sequence.is_paused]
        counts: dict[int, int] = {}
        for sequence in active:
            sequence.rank = counts.get(sequence.group, 0)
            counts[sequence.group] = sequence.rank + 1 + len(sequence.followers)
        return sorted(active, key=_RANK)

    def _give_places(self, in_turn: list[TokenSequence]) -> list[TokenSequence]:
        placed: list[TokenSequence] = []
        adapters: set[Lora] = set()
        is_adapter_waiting = False
        for sequence in in_turn:
            if max(len(placed), sequence.rank) >= self._max_sequences:
                break
            if (lora := sequence.lora) and not lora.is_pinned:
                # Nobody new passes one who waits for an adapter's place, or busy adapters would keep theirs for ever.
                if is_adapter_waiting and not sequence.blocks:
                    continue
                if lora not in adapters and len(adapters) >= self.adapter_places:
                    is_adapter_waiting = True
                    continue
                adapters.add(lora)
            placed.append(sequence)
        return placed

    def _share_among_prompts(self, placed: list[TokenSequence], budget: int, shares: dict[TokenSequence, int]) -> None:
        """Half goes in turn, so that every prompt ends. Half goes to the shortest, so a long one holds up none."""
        prompts, has_blocks = [each for each in placed if each not in shares], True

        def spend(order: list[TokenSequence], tokens: int) -> int:
            nonlocal has_blocks
            for sequence in order:
                if tokens <= 0:
                    break
                if not sequence.blocks:
                    cached = self._find_cached(sequence)
                    if not has_blocks or self._awaits_prefix(sequence, len(cached), placed, shares):
                        continue
                    has_blocks = self._admit(sequence, cached)  # else later ones must not take what it waits for
                    for preempted in [each for each in shares if not each.blocks]:
                        del shares[preempted]
                if sequence.blocks and (missing := sequence.num_uncomputed - shares.get(sequence, 0)):
                    count = min(missing, tokens) if self._splits_prompts else missing
                    shares[sequence], tokens = shares.get(sequence, 0) + count, tokens - count
            return tokens

        def left_to_compute(sequence: TokenSequence) -> int:
            known = shares.get(sequence, 0) if sequence.blocks else len(self._find_cached(sequence)) * block_tokens
            return sequence.num_uncomputed - known

        block_tokens = self.pool.block_tokens
        if (left := budget // 2 + spend(prompts, budget - budget // 2)) > 0:
            spend(sorted(prompts, key=left_to_compute), left)

    def _find_cached(self, sequence: TokenSequence) -> list[int]:
        return self.pool.find(self._hashes(sequence, 0, sequence.first_unread))

    def _awaits_prefix(
        self, sequence: TokenSequence, index: int, placed: list[TokenSequence], shares: dict[TokenSequence, int]
    ) -> bool:
        """Whether the block at `index`, its first uncached one, will be computed by one that goes before it."""
        start, end = index * self.pool.block_tokens, (index + 1) * self.pool.block_tokens
        if not (name := self._hashes(sequence, start, min(end, sequence.first_unread))):
            return False
        return any(
            other.blocks and other.num_computed < end <= len(other.tokens) and self._hashes(other, start, end) == name
            for other in (*placed[: placed.index(sequence)], *shares)
        )

    def _grow_running(self, in_turn: list[TokenSequence]) -> None:
        """Give each running sequence blocks for all its tokens. If they run out, the last in turn gives way."""
        for sequence in in_turn:
            while sequence.blocks and (missing := self._blocks_needed(sequence) - len(sequence.blocks)) > 0:
                if blocks := self._acquire([], missing, sequence.rank):
                    sequence.blocks += blocks
                else:
                    self._preempt(max(reversed(self.running), key=_RANK))

    def _acquire(self, cached: list[int], new: int, rank: int) -> list[int] | None:
        """Paused sequences keep their blocks only while nobody needs them, and later ranks while no first one does."""
        while (blocks := self.pool.acquire(cached, new)) is None:
            if not (spare := [each for each in self.running if each.is_paused or each.rank > rank == 0]):
                break
            self._preempt(max(reversed(spare), key=attrgetter("is_paused", "rank")))
        return blocks

    def _preempt(self, sequence: TokenSequence) -> None:
        self.waiting.appendleft(sequence)
        self._vacate(sequence)
        self.preemptions += 1

    def _admit(self, sequence: TokenSequence, cached: list[int]) -> bool:
        # Reserving the whole prompt now means that no prefill is abandoned for lack of its own space.
        blocks = self._acquire(cached, self._blocks_needed(sequence) - len(cached), sequence.rank)
        if blocks is None:
            return False
        sequence.blocks, sequence.num_computed = blocks, len(cached) * self.pool.block_tokens
        self.tokens_admitted += len(sequence.tokens)
        self.tokens_reused += sequence.num_computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _vacate(self, sequence: TokenSequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed, sequence.native_cache = [], 0, None

    def _blocks_needed(self, sequence: TokenSequence, more_tokens: int = 0) -> int:
        return -(-(len(sequence.tokens) + more_tokens) // self.pool.block_tokens)

    def _hashes(self, sequence: TokenSequence, start: int, end: int) -> list[bytes]:
        """Names of the blocks whose last token lies in `start:end`. With the cache off, blocks have none."""
        if not self.pool.cache_blocks:
            return []
        size, known = self.pool.block_tokens, sequence.block_hashes
        for index in range(len(known), end // size):
            previous = known[-1] if known else _name_origin(sequence)
            images = b"".join(each.digest for each in sequence.images if each.positions[0] // size == index)
            known.append(hash_block(previous + images, sequence.tokens[index * size : (index + 1) * size]))
        return known[start // size : end // size]


def _name_origin(sequence: TokenSequence) -> bytes:
    """What keys and values depend on besides the prompt, and who may share them."""
    tenant = hash_block(sequence.request.tenant.encode(), [])
    return tenant + sequence.lora.digest if sequence.lora else tenant
