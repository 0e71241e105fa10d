"""One rule: a sequence has tokens known and tokens computed, and a step spends a budget on the uncomputed ones.

Chunked prefill is a prompt with more of them than the budget. A prefix cache hit starts a sequence with some computed.
Preemption makes all of them uncomputed again, and a resumed sequence starts that way. A paused one gets no budget.

Requests take turns. A sequence's rank is its place among those of its request, and a lower rank goes first for places
in the batch and for blocks. So a request with many prompts or answers gets what the others leave.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import product, starmap, takewhile
from operator import attrgetter, eq, methodcaller

from djl_python.engine.caches.blocks import BlockPool, hash_block
from djl_python.engine.caches.disk import DiskCache
from djl_python.engine.caches.layer_cache import LayerCache
from djl_python.engine.caches.partial_blocks import PartialBlocks
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.lora import Lora

# Of the sequences that have a place, those that go into the step, and the most tokens that it should compute.
Pace = Callable[[list[TokenSequence]], tuple[list[TokenSequence], int | None]]
_RANK = attrgetter("rank")


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        step_tokens: int,
        max_sequences: int,
        splits_prompts: bool = True,
        layer_caches: tuple[LayerCache, ...] = (),
    ) -> None:
        self.pool = pool
        self.layer_caches = layer_caches
        self.partial_blocks: PartialBlocks | None = None  # only if there are no `layer_caches`
        self.disk: DiskCache | None = None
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
        if can_wait or not self._start(follower, shared, lambda cache: cache.fork(leader, follower)):
            self.add(follower)
            return False
        follower.num_computed = leader.num_computed
        self.running.insert(self.running.index(leader) + 1, follower)
        return True

    def remove(self, sequence: TokenSequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, pace: Pace = lambda sequences: (sequences, None)) -> list[Chunk]:
        if self.disk:
            self.disk.publish_restored()
        self._grow_running(in_turn := self._rank())
        placed, token_limit = pace(self._give_places(in_turn))
        budget = min(self.step_tokens, token_limit or self.step_tokens)
        decodes = [each for each in placed if each.blocks and each.num_uncomputed == 1]
        shares = dict.fromkeys(decodes[:budget], 1)  # they go first
        if len(shares) < min(len(placed), budget):
            self._share_among_prompts(placed, budget - len(shares), shares)
        chunks = [
            Chunk(each, each.num_computed, each.num_computed + count, each.first_unread)
            for each, count in shares.items()
        ]
        if self.layer_caches:
            self._prepare_layer_caches(chunks, placed)
        return chunks

    def make_room(self, sequence: TokenSequence, more_tokens: int) -> bool:
        """Give a running sequence room for its tokens and for more, if that costs no other sequence its own."""
        if (missing := self._blocks_needed(sequence, more_tokens) - len(sequence.blocks)) > 0:
            if not (blocks := self.pool.acquire([], missing)):
                return False
            sequence.blocks += blocks
        return all(cache.grow(sequence, more_tokens) for cache in self.layer_caches)

    def complete(self, chunk: Chunk) -> None:
        """Record that a chunk was computed."""
        sequence = chunk.sequence
        sequence.num_computed = chunk.end
        sequence.first_unread = max(sequence.first_unread, chunk.end)
        filled = self._hashes(sequence, chunk.start, chunk.end)
        for index, name in enumerate(filled, start=chunk.start // self.pool.block_tokens):
            self._publish(sequence, index, name)
        for cache in self.layer_caches:
            cache.complete(chunk, filled)
        if self.disk:
            self.disk.save(sequence, filled)

    def _publish(self, sequence: TokenSequence, index: int, name: bytes = b"") -> None:
        """Without a name, it is the last block, as far as that is computed."""
        start = index * self.pool.block_tokens
        end = min(start + self.pool.block_tokens, sequence.num_computed)
        previous, tokens = _name_before(sequence, index), sequence.tokens[start:end]
        self.pool.publish(sequence.blocks[index], name := name or hash_block(previous, tokens))
        if self.partial_blocks and not sequence.images:
            self.partial_blocks.note(previous, name, tokens)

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
                    before = *placed[: placed.index(sequence)], *shares
                    if not has_blocks or self._is_restoring(sequence) or any(self._computing_prefix(sequence, before)):
                        continue
                    has_blocks = self._admit(sequence)  # else later ones must not take what it waits for
                    for preempted in [each for each in shares if not each.blocks]:
                        del shares[preempted]
                if sequence.blocks and (missing := sequence.num_uncomputed - shares.get(sequence, 0)):
                    start = len(sequence.tokens) - missing
                    count = (
                        sequence.chunk_end(start + min(missing, tokens)) - start if self._splits_prompts else missing
                    )
                    shares[sequence], tokens = shares.get(sequence, 0) + count, tokens - count
            return tokens

        def left_to_compute(sequence: TokenSequence) -> int:
            known = shares.get(sequence, 0) if sequence.blocks else len(self._find_cached(sequence)) * block_tokens
            return sequence.num_uncomputed - known

        block_tokens = self.pool.block_tokens
        if (left := budget // 2 + spend(prompts, budget - budget // 2)) > 0:
            spend(sorted(prompts, key=left_to_compute), left)

    def _find_cached(self, sequence: TokenSequence) -> list[int]:
        """The blocks of the longest prefix for which every layer has what it needs."""
        found = self.pool.find(names := self._hashes(sequence, 0, sequence.first_unread))
        usable = len(found)
        while usable and not all(cache.can_resume(names, usable) for cache in self.layer_caches):
            usable -= 1
        if usable < len(found):  # then a third prompt will find the rest too
            sequence.branch_points.add(len(found) * self.pool.block_tokens)
        return found[:usable]

    def _is_restoring(self, sequence: TokenSequence) -> bool:
        if not self.disk:
            return False
        names = self._hashes(sequence, 0, sequence.first_unread)
        return self.disk.is_restoring(sequence, names, len(self._find_cached(sequence)))

    def _computing_prefix(
        self, sequence: TokenSequence, others: Iterable[TokenSequence]
    ) -> Iterator[tuple[TokenSequence, int]]:
        """Those that are about to compute more of its prompt than is cached, each with the tokens that they share."""
        size = self.pool.block_tokens
        cached = len(self._find_cached(sequence)) * size
        names = self._hashes(sequence, cached, sequence.first_unread)
        for other in others:
            if other.blocks and other.num_computed < cached + len(names) * size:
                pairs = zip(names, self._hashes(other, cached, len(other.tokens)), strict=False)
                shared = cached + size * sum(takewhile(bool, starmap(eq, pairs)))
                if shared > max(cached, other.num_computed):
                    yield other, shared

    def _prepare_layer_caches(self, chunks: list[Chunk], placed: list[TokenSequence]) -> None:
        for waiting in (each for each in placed if not each.blocks):
            for other, shared in self._computing_prefix(waiting, (chunk.sequence for chunk in chunks)):
                other.branch_points.add(shared)
        for cache, chunk in product(self.layer_caches, chunks):
            cache.prepare(chunk)

    def _grow_running(self, in_turn: list[TokenSequence]) -> None:
        """Give each running sequence room for all its tokens. If that runs out, the last in turn gives way."""
        for sequence in in_turn:
            while sequence.blocks and not self.make_room(sequence, 0):
                if not self._preempt_spare(sequence.rank):
                    self._preempt(max(reversed(self.running), key=_RANK))

    def _preempt_spare(self, rank: int) -> bool:
        """Paused sequences keep their blocks only while nobody needs them, and later ranks while no first one does."""
        if spare := [each for each in self.running if each.is_paused or each.rank > rank == 0]:
            self._preempt(max(reversed(spare), key=attrgetter("is_paused", "rank")))
        return bool(spare)

    def _preempt(self, sequence: TokenSequence) -> None:
        self.waiting.appendleft(sequence)
        self._vacate(sequence)
        self.preemptions += 1

    def _admit(self, sequence: TokenSequence) -> bool:
        while True:  # an attempt that fails may have evicted what it found
            cached = self._find_cached(sequence)
            names = sequence.block_hashes[: len(cached)]
            if self._start(sequence, cached, methodcaller("admit", sequence, names)):
                break
            if not self._preempt_spare(sequence.rank):
                return False
        sequence.num_computed = start = len(cached) * self.pool.block_tokens
        if self.partial_blocks and not sequence.images:
            rest = sequence.tokens[start : min(sequence.first_unread, start + self.pool.block_tokens - 1)]
            sequence.num_computed += self.partial_blocks.reuse(
                _name_before(sequence, len(cached)), rest, sequence.blocks[len(cached)]
            )
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.tokens_admitted += len(sequence.tokens)
        self.tokens_reused += sequence.num_computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _start(self, sequence: TokenSequence, shared: list[int], start: Callable[[LayerCache], bool]) -> bool:
        """Take room in every pool, or in none. With that of a whole prompt, no prefill is abandoned for its lack."""
        sequence.blocks = self.pool.acquire(shared, self._blocks_needed(sequence) - len(shared)) or []
        if sequence.blocks and not all(map(start, self.layer_caches)):
            self._release(sequence)
        return bool(sequence.blocks)

    def _vacate(self, sequence: TokenSequence) -> None:
        if self.disk:
            self.disk.save_all(self._hashes(sequence, 0, sequence.num_computed), len(self.running) == 1)
            sequence.has_read_disk = False
        self.running.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: TokenSequence) -> None:
        whole, rest = divmod(sequence.num_computed, self.pool.block_tokens)
        if rest and self.partial_blocks and not sequence.images:
            self._hashes(sequence, 0, sequence.num_computed)  # one that was forked may not know them
            self._publish(sequence, whole)
        self.pool.release(sequence.blocks)
        for cache in self.layer_caches:
            cache.vacate(sequence)
        sequence.blocks, sequence.num_computed, sequence.native_cache = [], 0, None

    def _blocks_needed(self, sequence: TokenSequence, more_tokens: int = 0) -> int:
        return -(-(len(sequence.tokens) + more_tokens) // self.pool.block_tokens)

    def _hashes(self, sequence: TokenSequence, start: int, end: int) -> list[bytes]:
        """Names of the blocks whose last token lies in `start:end`. With the cache off, blocks have none."""
        if not self.pool.cache_blocks:
            return []
        size, known = self.pool.block_tokens, sequence.block_hashes
        for index in range(len(known), end // size):
            previous = _name_before(sequence, index)
            images = b"".join(each.digest for each in sequence.images if each.positions[0] // size == index)
            known.append(hash_block(previous + images, sequence.tokens[index * size : (index + 1) * size]))
        return known[start // size : end // size]


def _name_before(sequence: TokenSequence, index: int) -> bytes:
    """Before the first block stands what keys and values depend on besides the prompt, and who may share them."""
    if index:
        return sequence.block_hashes[index - 1]
    tenant = hash_block(sequence.request.tenant.encode(), [])
    return b"".join([tenant, *(each.digest for each in (sequence.lora, sequence.source) if each)])
