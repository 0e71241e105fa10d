"""What the engine asks of a model."""

from typing import Protocol

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.lora import Shape
from djl_python.engine.sequence import Chunk, Sequence


class Unsupported(Exception):
    """Why a runner cannot serve a model."""


class DeviceLost(RuntimeError):
    """The GPU will compute nothing more for this process."""


class Runner(Protocol):
    vocab_size: int
    context_length: int
    kv_bytes_per_token: int
    shares_blocks: bool  # keys and values are in the pool, so a prefix can be reused and a wrong guess dropped
    splits_prompts: bool  # a prompt may be computed in several chunks
    adaptable: dict[str, Shape]  # the modules that a LoRA adapter may change

    @property
    def name(self) -> str: ...

    @property
    def progress(self) -> int:
        """Changes whenever `forward` gets further. It is read from another thread."""

    def gpu_room(self, step_tokens: int) -> int | None:
        """Bytes that the pool may take on a GPU, beside a step of this size. None on the CPU."""
        return None

    def check_device(self) -> None:
        """After a failed step. Raises DeviceLost if every later one would fail too."""
        return

    def reserve(self, blocks: int) -> None:
        """Make room for a pool of this many blocks. Whatever was computed before is lost."""

    def give_back(self, block: int) -> None:
        """Free the memory of an empty block, until it is next written."""

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        """Give `follower` whatever it does not yet share of the state that `leader` has computed."""

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        """Compute the chunks, and write a row of `logits` for each of their `logit_positions`, in order."""
