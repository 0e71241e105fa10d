"""What the engine asks of a model."""

from typing import Protocol

from djl_python.engine.caches.layer_cache import PoolMemory
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.sequence import Chunk, EncodedSource, TokenSequence
from djl_python.engine.weights.lora import LinearShape


class Runner(Protocol):
    vocab_size: int
    context_length: int
    kv_bytes_per_token: int  # in the main pool
    shares_blocks: bool  # keys and values are in the pool, so a prefix can be reused and a rejected draft dropped
    splits_prompts: bool  # a prompt may be computed in several chunks
    adaptable: dict[str, LinearShape]  # the modules that a LoRA adapter may change
    # Pools beside the main one, which are reserved before it.
    window_memory: PoolMemory | None = None
    window: int = 0  # the most positions that those layers see
    state_memory: PoolMemory | None = None
    whole_image_tokens: int = 0  # a step may pass its budget by so many, to reach an image's end
    source_tokens: int = 0  # the most that an encoder's output takes of a sequence, beside the context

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
        """Free the memory of an empty block, until it is next written, if the runner can."""
        return

    def encode_example(self) -> EncodedSource | None:
        """For a model whose sequences need one."""
        return None

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        """Give `follower` whatever it does not yet share of the state that `leader` has computed."""

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        """Compute the chunks, and write a row of `logits` for each of their `logit_positions`, in order."""
