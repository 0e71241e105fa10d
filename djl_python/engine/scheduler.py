"""One rule: a sequence has tokens known and tokens computed, and a step spends a budget closing the gaps.

Chunked prefill is a gap larger than the budget. Prefix reuse starts a sequence with part of its gap closed.
Preemption opens the whole gap again, and a resumed sequence starts that way. A paused one gets none of the budget.
"""

from collections import deque

from djl_python.engine.blocks import BlockPool, hash_block
from djl_python.engine.lora import Lora
from djl_python.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(self, pool: BlockPool, step_tokens: int, max_sequences: int, splits_prompts: bool = True) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()  # these hold no blocks
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.tokens_admitted = 0
        self.tokens_reused = 0  # of those, found in the cache
        self.step_tokens = step_tokens
        self.adapter_places = max_sequences  # for adapters in a step, besides those that are pinned
        self._max_sequences = max_sequences
        self._splits_prompts = splits_prompts

    def add(self, sequence: Sequence) -> None:
        """The sequence, at its longest, must fit the pool alone."""
        self.waiting.append(sequence)

    def fork(self, leader: Sequence, follower: Sequence) -> bool:
        """Start `follower` on the prompt that `leader` has computed: the same full blocks, and one of its own.

        The caller fills that one. False if there is no room, and the follower waits its turn like any other.
        """
        shared = leader.blocks[: leader.computed // self.pool.block_tokens]
        if (blocks := self.pool.acquire(shared, self._blocks_needed(follower) - len(shared))) is None:
            self.add(follower)
            return False
        follower.blocks, follower.computed = blocks, leader.computed
        self.running.insert(self.running.index(leader) + 1, follower)
        return True

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, token_limit: int | None = None) -> list[Chunk]:
        self._grow_running()
        chunks: list[Chunk] = []
        budget = min(self.step_tokens, token_limit or self.step_tokens)
        adapters: set[Lora] = set()
        active = [each for each in self.running if not each.is_paused and self._take_place(each, adapters)]
        active = active[: self._max_sequences]
        for sequence in sorted(active, key=lambda sequence: sequence.gap > 1):  # decodes first
            if budget > 0:
                chunks.append(self._next_chunk(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start

        has_places = True
        for sequence in [sequence for sequence in self.waiting if not sequence.is_paused]:
            if budget <= 0 or len(chunks) >= self._max_sequences:
                break
            # Nobody who needs a place passes one who waits for it, or busy adapters would keep theirs for ever.
            has_places = has_places and self._take_place(sequence, adapters)
            if not has_places and sequence.lora and not sequence.lora.is_pinned:
                continue
            hashes = self._hashes(sequence, 0, sequence.first_unread)
            cached = self.pool.find(hashes)
            if len(cached) < len(hashes) and self._is_computing(chunks, hashes[len(cached)]):
                continue  # Its prefix will be in the cache after this step.
            if not self._admit(sequence, cached):
                break
            chunks.append(self._next_chunk(sequence, budget))
            budget -= chunks[-1].end - chunks[-1].start
        return chunks

    def make_room(self, sequence: Sequence, more_tokens: int) -> bool:
        """Give a running sequence blocks for tokens that it may get, if that costs no other sequence its own."""
        blocks = self.pool.acquire([], max(0, self._blocks_needed(sequence, more_tokens) - len(sequence.blocks)))
        sequence.blocks += blocks or []
        return blocks is not None

    def complete(self, chunk: Chunk) -> None:
        """Record that a chunk was computed."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        sequence.first_unread = max(sequence.first_unread, chunk.end)
        filled = self._hashes(sequence, chunk.start, chunk.end)
        for index, name in enumerate(filled, start=chunk.start // self.pool.block_tokens):
            self.pool.publish(sequence.blocks[index], name)

    def _take_place(self, sequence: Sequence, adapters: set[Lora]) -> bool:
        """Count the sequence's adapter among the step's, unless there is no place for it."""
        if not (lora := sequence.lora) or lora.is_pinned or lora in adapters:
            return True
        if has_place := len(adapters) < self.adapter_places:
            adapters.add(lora)
        return has_place

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        end = sequence.computed + (min(sequence.gap, budget) if self._splits_prompts else sequence.gap)
        return Chunk(sequence, sequence.computed, end, sequence.first_unread)

    def _grow_running(self) -> None:
        """Give each running sequence blocks for all its tokens. If they run out, the youngest gives way."""
        for sequence in [sequence for sequence in self.running if not sequence.is_paused]:
            while sequence.blocks and (missing := self._blocks_needed(sequence) - len(sequence.blocks)) > 0:
                if blocks := self._acquire([], missing):
                    sequence.blocks += blocks
                else:
                    self._preempt(self.running[-1])

    def _acquire(self, cached: list[int], new: int) -> list[int] | None:
        """Paused sequences keep their blocks only while nobody else needs them."""
        while (blocks := self.pool.acquire(cached, new)) is None:
            if not (paused := [sequence for sequence in self.running if sequence.is_paused]):
                break
            self._preempt(paused[-1])
        return blocks

    def _preempt(self, sequence: Sequence) -> None:
        self.waiting.appendleft(sequence)
        self._vacate(sequence)
        self.preemptions += 1

    def _admit(self, sequence: Sequence, cached: list[int]) -> bool:
        # Reserving the whole prompt now means that no prefill is abandoned for lack of its own space.
        blocks = self._acquire(cached, self._blocks_needed(sequence) - len(cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(cached) * self.pool.block_tokens
        self.tokens_admitted += len(sequence.tokens)
        self.tokens_reused += sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.native_cache = [], 0, None

    def _blocks_needed(self, sequence: Sequence, more_tokens: int = 0) -> int:
        return -(-(len(sequence.tokens) + more_tokens) // self.pool.block_tokens)

    def _is_computing(self, chunks: list[Chunk], name: bytes) -> bool:
        return any(name in self._hashes(chunk.sequence, chunk.start, chunk.end) for chunk in chunks)

    def _hashes(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """Names of the blocks whose last token lies in `start:end`. With the cache off, blocks have none."""
        if not self.pool.cache_blocks:
            return []
        size, known = self.pool.block_tokens, sequence.block_hashes
        for index in range(len(known), end // size):
            previous = known[-1] if known else _name_origin(sequence)
            pictures = b"".join(each.digest for each in sequence.pictures if each.positions[0] // size == index)
            known.append(hash_block(previous + pictures, sequence.tokens[index * size : (index + 1) * size]))
        return known[start // size : end // size]


def _name_origin(sequence: Sequence) -> bytes:
    """What keys and values depend on besides the prompt, and who may share them."""
    tenant = hash_block(sequence.request.tenant.encode(), [])
    return tenant + sequence.lora.digest if sequence.lora else tenant
