"""Recurrent state. A sequence updates one slot in place, and a prefix can be reused only where a snapshot was taken.

A snapshot is the state at the end of a block, under that block's hash. Draft tokens each leave their state in a slot
of their own, since a recurrence cannot be undone.
"""

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.caches.layer_cache import LayerCache, PoolMemory
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.sequence import Chunk, StateSlots, TokenSequence

_TURN_MARKER_TOKENS = 16  # at a prompt's end, which a chat template may write otherwise in the next turn


class StateCache(LayerCache):
    def __init__(self, pool: BlockPool, memory: PoolMemory, snapshot_interval: int) -> None:
        """`snapshot_interval` is in tokens, and a multiple of a block."""
        self.pool, self.memory = pool, memory
        self._interval = snapshot_interval

    def needs(self, names: list[bytes], blocks: int) -> list[bytes]:
        return names[blocks - 1 : blocks]

    def lasting(self, sequence: TokenSequence, names: list[bytes]) -> list[bytes]:
        return [name for name in names if name != sequence.slots.latest]

    def admit(self, sequence: TokenSequence, names: list[bytes]) -> bool:
        if slots := self.pool.acquire(self.pool.find(names[-1:]), 1):
            sequence.slots = StateSlots(source=slots[0], own=slots[-1])
        return bool(slots)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> bool:
        if has_room := self.admit(follower, []):
            self.memory.copy(leader.slots.own, follower.slots.own)
        return has_room

    def grow(self, sequence: TokenSequence, drafts: int) -> bool:
        slots = sequence.slots
        if not drafts:  # a new step begins
            self._drop_unused(slots)
            return True
        slots.drafts = self.pool.acquire([], drafts) or []
        if slots.drafts:
            self._plan_snapshots(sequence, len(sequence.tokens), len(sequence.tokens) + drafts)
        return bool(slots.drafts)

    def prepare(self, chunk: Chunk) -> None:
        self._plan_snapshots(chunk.sequence, chunk.start, chunk.end)

    def complete(self, chunk: Chunk, names: list[bytes]) -> None:
        sequence, slots = chunk.sequence, chunk.sequence.slots
        if chunk.is_accepted_draft:
            self.pool.release([slots.own])
            slots.own = slots.drafts.pop(0)
        elif slots.source != slots.own:
            self.pool.release([slots.source])
        slots.source = slots.own
        for blocks, name in enumerate(names, start=chunk.start // BLOCK_TOKENS + 1):
            if (slot := slots.snapshots.pop(blocks * BLOCK_TOKENS, None)) is not None:
                self.pool.publish(slot, name)
                self.pool.release([slot])
                # Nobody knows where an answer ends, so each of its blocks replaces the one before.
                if not self._is_kept(sequence, blocks * BLOCK_TOKENS):
                    self.pool.forget(slots.latest)
                    slots.latest = name

    def vacate(self, sequence: TokenSequence) -> None:
        self._drop_unused(slots := sequence.slots)
        self.pool.release(list({slots.source, slots.own} - {-1}))
        sequence.slots = StateSlots()

    def _drop_unused(self, slots: StateSlots) -> None:
        """Those of drafts that were wrong."""
        self.pool.release([*slots.drafts, *slots.snapshots.values()])
        slots.drafts, slots.snapshots = [], {}

    def _plan_snapshots(self, sequence: TokenSequence, start: int, end: int) -> None:
        """They are never worth a wait, so they are left out when no slot is free."""
        if not self.pool.cache_blocks:
            return
        snapshots, latest = (
            sequence.slots.snapshots,
            max(len(sequence.request.prompt_ids), len(sequence.tokens) - BLOCK_TOKENS),
        )
        for length in range(start // BLOCK_TOKENS * BLOCK_TOKENS + BLOCK_TOKENS, end + 1, BLOCK_TOKENS):
            is_wanted = length >= latest or self._is_kept(sequence, length)
            if is_wanted and length not in snapshots and (slots := self.pool.acquire([], 1)):
                snapshots[length] = slots[0]

    def _is_kept(self, sequence: TokenSequence, length: int) -> bool:
        prompt = len(sequence.request.prompt_ids)
        ends = (prompt - before for before in (1, _TURN_MARKER_TOKENS))
        is_prompts_last = any(length <= end < length + BLOCK_TOKENS for end in ends)
        return is_prompts_last or length in sequence.branch_points or length % self._interval == 0
