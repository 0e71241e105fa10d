"""A pool beside the main one, for layers that keep less than every position."""

from typing import Any, Protocol

from numpy.typing import NDArray

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.sequence import Chunk, TokenSequence


class PoolMemory(Protocol):
    """The runner's side of a pool."""

    @property
    def block_bytes(self) -> int: ...

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """A block is one entry of each."""

    def reserve(self, blocks: int) -> None: ...

    def give_back(self, block: int) -> None: ...

    def copy(self, source: int, target: int) -> None: ...


class LayerCache(Protocol):
    """`names` are the hashes of a sequence's first blocks. False means that there is no room."""

    pool: BlockPool
    memory: PoolMemory

    def needs(self, names: list[bytes], blocks: int) -> list[bytes]:
        """The names that a sequence must find here to go on after that many blocks."""

    def can_resume(self, names: list[bytes], blocks: int) -> bool:
        return all(map(self.pool.look_up, self.needs(names, blocks)))

    def lasting(self, sequence: TokenSequence, names: list[bytes]) -> list[bytes]:
        """Of those that a running sequence has just filled, the ones that it will not replace."""
        return names

    def admit(self, sequence: TokenSequence, names: list[bytes]) -> bool:
        """Start a sequence after those blocks."""

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> bool:
        """Start `follower` where `leader` is."""

    def grow(self, sequence: TokenSequence, drafts: int) -> bool:
        """Make room for its next chunk, with that many draft tokens."""

    def prepare(self, chunk: Chunk) -> None:
        """Before the chunk is computed."""
        return

    def complete(self, chunk: Chunk, names: list[bytes]) -> None:
        """After it. `names` are those of the blocks that it filled."""

    def vacate(self, sequence: TokenSequence) -> None: ...
