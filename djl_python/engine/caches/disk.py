"""The prefix cache on disk. It only puts blocks back into the pools, where the scheduler finds them as usual.

Threads read and write, so no step waits for the disk. The writer holds no block: it copies one, and checks that it
was not evicted meanwhile. So a slow disk costs running requests nothing, and only gets fewer blocks.
"""

import functools
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from djl_python.engine.caches.block_files import BlockFiles, Parts
from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.caches.layer_cache import LayerCache, PoolMemory
from djl_python.engine.sequence import TokenSequence

_READERS = 4
_WRITER_SHARE = 0.01  # of a core, while sequences run. A step waits for as long as the writer has its core.


@dataclass(frozen=True, eq=False)
class _Store:
    """One pool. All of them use the same names, so each has a mark for its own files."""

    mark: bytes
    pool: BlockPool
    memory: PoolMemory

    def parts(self, block: int) -> Parts:
        return [array[block] for array in self.memory.arrays]


class _Read(NamedTuple):
    store: _Store
    name: bytes
    block: int
    is_sound: Future[bool]


class _Restoring(NamedTuple):
    reads: list[_Read]
    held: list[tuple[BlockPool, list[int]]]  # with those of the prefix that were in memory already


class DiskCache:
    def __init__(
        self, files: BlockFiles, pool: BlockPool, memory: PoolMemory, layer_caches: tuple[LayerCache, ...]
    ) -> None:
        self._files, self._main = files, _Store(b"", pool, memory)
        self._others = [(each, _Store(type(each).__name__.encode(), each.pool, each.memory)) for each in layer_caches]
        self._is_idle = threading.Event()
        self._restoring: dict[TokenSequence, _Restoring] = {}
        self._readers, self._writer = ThreadPoolExecutor(_READERS, "disk-reader"), ThreadPoolExecutor(1, "disk-writer")

    def is_restoring(self, sequence: TokenSequence, names: list[bytes], in_memory: int) -> bool:
        """Whether a sequence should wait before it starts. It begins a read if the disk has more of its `names`."""
        if sequence in self._restoring:
            return True
        if sequence.has_read_disk or not (wanted := self._find(names, in_memory)):
            return False
        being_read = {(each.store.mark, each.name) for others in self._restoring.values() for each in others.reads}
        if any((store.mark, name) in being_read for store, own in wanted for name in own):
            return True
        held: list[tuple[BlockPool, list[int]]] = []
        missing = []
        for store, own in wanted:
            found = [published.block for published in map(store.pool.look_up, own) if published]
            if (blocks := store.pool.acquire(found, len(own) - len(found))) is None:
                _release(held)
                return False
            held.append((store.pool, blocks))
            absent = (name for name in own if not store.pool.look_up(name))
            missing += [(store, name, block) for name, block in zip(absent, blocks[len(found) :], strict=True)]
        reads = [
            _Read(store, name, block, self._readers.submit(self._files.read, store.mark + name, store.parts(block)))
            for store, name, block in missing
        ]
        self._restoring[sequence], sequence.has_read_disk = _Restoring(reads, held), True
        return True

    def publish_restored(self) -> None:
        for sequence, (reads, held) in list(self._restoring.items()):
            if all(each.is_sound.done() for each in reversed(reads)):
                for store, name, block, is_sound in reads:
                    if is_sound.result():
                        store.pool.publish(block, name)
                _release(held)
                del self._restoring[sequence]

    def wait(self, seconds: float) -> None:
        """For the oldest read."""
        if oldest := next(iter(self._restoring.values()), None):
            wait([each.is_sound for each in oldest.reads], seconds)

    def save(self, sequence: TokenSequence, names: list[bytes]) -> None:
        """Of blocks that it has just filled."""
        self._is_idle.clear()
        if names:
            self._writer.submit(self._write, self._main, names)
            for cache, store in self._others:
                self._writer.submit(self._write, store, cache.lasting(sequence, names))

    def save_all(self, names: list[bytes], is_last: bool) -> None:
        """Of a sequence that ends. Its start is marked as used last, since the rest is of no use without it."""
        for store in (*(store for _, store in self._others), self._main):
            self._writer.submit(self._write, store, names[::-1])
        if is_last:
            self._is_idle.set()

    def flush(self) -> None:
        self._is_idle.set()
        self._writer.submit(int).result()

    def close(self) -> None:
        self._is_idle.set()
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _find(self, names: list[bytes], in_memory: int) -> list[tuple[_Store, list[bytes]]]:
        """For each pool, the names that the longest prefix needs. Nothing if the disk adds no block to it."""

        @functools.cache
        def has(store: _Store, name: bytes) -> bool:
            return bool(store.pool.look_up(name)) or self._files.has(store.mark + name)

        longest = next((at for at in range(in_memory, len(names)) if not has(self._main, names[at])), len(names))
        for blocks in range(longest, in_memory, -1):
            others = [(store, cache.needs(names, blocks)) for cache, store in self._others]
            if all(has(store, name) for store, own in others for name in own):
                return [(self._main, names[:blocks]), *others]
        return []

    def _write(self, store: _Store, names: list[bytes]) -> None:
        for name in names:
            start = time.thread_time()
            if not self._files.mark_used(store.mark + name) and (published := store.pool.look_up(name)):
                is_unchanged = functools.partial(_is_still, store.pool, name, published)
                self._files.write(store.mark + name, store.parts(published.block), is_unchanged)
            self._is_idle.wait((time.thread_time() - start) / _WRITER_SHARE)


def _is_still(pool: BlockPool, name: bytes, published: object) -> bool:
    return pool.look_up(name) is published


def _release(held: Iterable[tuple[BlockPool, list[int]]]) -> None:
    for pool, blocks in held:
        pool.release(blocks)
