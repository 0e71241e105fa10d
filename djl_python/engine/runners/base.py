"""What the engine asks of a model."""

from typing import Protocol

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.sequence import Chunk, Sequence


class Runner(Protocol):
    name: str
    vocab_size: int
    context_length: int
    kv_bytes_per_token: int
    shares_blocks: (
        bool  # keys and values live in the pool's blocks, so a prefix can be reused and a wrong guess dropped
    )
    splits_prompts: bool  # a prompt may be computed in several chunks

    @property
    def progress(self) -> int:
        """Changes whenever `forward` gets further. It is read from another thread."""

    def reserve(self, blocks: int) -> None:
        """Make room for a pool of this many blocks. Called once, before `forward`."""

    def give_back(self, block: int) -> None:
        """Free the memory of an empty block, until it is next written."""

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        """Give `follower` whatever it does not yet share of the state that `leader` has computed."""

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        """Compute the chunks, and write a row of `logits` for each of their `logit_positions`, in order."""
