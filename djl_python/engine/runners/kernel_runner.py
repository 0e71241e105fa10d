"""The Llama family on our CPU kernels."""

from collections.abc import Callable

import numpy as np

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels import attention, decoder
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, round_up
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.team import Team
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.lora import Shape
from djl_python.engine.runners.base import Runner
from djl_python.engine.runners.llama_family import Architecture, read_architecture
from djl_python.engine.runners.packing import pack_model
from djl_python.engine.runners.step_layout import AdapterSites, lay_out, picture_rows
from djl_python.engine.runners.vision_language import find_decoder
from djl_python.engine.sequence import Chunk, Sequence


class KernelRunner(Runner):
    name = "CPU kernels"
    shares_blocks = True
    splits_prompts = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        team: Team,
        step_tokens: int,
        report: Callable[[str], None],
        quantizes: bool = False,
    ) -> None:
        stored = find_decoder(checkpoint)
        self._shape = shape = read_architecture(stored.config)
        self._model = pack_model(stored.tensors, shape, quantizes, report)
        self._team = team
        self._quantizes = quantizes
        self.vocab_size = shape.vocab_size
        self.context_length = shape.context_length
        self.reserve(1)
        self.kv_bytes_per_token = self._pages.bytes_per_token

        def rows(width: int) -> Floats:
            return allocate_rows(step_tokens, round_up(width, GROUP))

        queries = shape.query_heads * shape.head_size
        code_bytes = round_up(max(shape.hidden_size, queries, shape.mlp_size), GROUP) // GROUP * GROUP_BYTES
        self._activations = decoder.Activations(
            hidden=rows(shape.hidden_size),
            normed=rows(shape.hidden_size),
            rotation=allocate(step_tokens, shape.head_size),
            qkv=rows(queries + 2 * shape.kv_heads * shape.head_size),
            attended=rows(queries),
            additions=allocate(step_tokens, 2 * round_up(shape.mlp_size, PANEL)),
            gated=rows(shape.mlp_size),
            spare=allocate(team.size, BLOCK_ROWS, PANEL),
            codes=allocate(step_tokens, code_bytes, dtype=np.int8) if quantizes else None,
        )
        self._group = shape.query_heads // shape.kv_heads
        self._scratch = attention.allocate_scratch(team.size, self._group, shape.head_size)
        self._sites = AdapterSites(_adapter_sites(shape, stored.module), team.size)
        self.adaptable = self._sites.shapes

    @property
    def progress(self) -> int:
        return self._team.tasks_done

    def reserve(self, blocks: int) -> None:
        shape = self._shape
        self._pages = attention.allocate_pages(blocks, shape.layers, shape.kv_heads, shape.head_size, self._quantizes)

    def give_back(self, block: int) -> None:
        self._pages.give_back(block)

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        self._pages.copy_unshared(leader.blocks, follower.blocks, leader.computed)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        batch = lay_out(chunks, self._group)
        for rows, embeddings in picture_rows(chunks):
            batch.tokens[rows], self._activations.hidden[rows, : self._shape.hidden_size] = decoder.EMBEDDED, embeddings
        step = (
            batch,
            self._sites.lay_out((chunk.sequence.lora, chunk.rows) for chunk in chunks),
            self._sites.lay_out((chunk.sequence.lora, len(chunk.logit_positions)) for chunk in chunks),
        )
        self._team.run(decoder.forward, self._model, self._pages, *step, self._activations, self._scratch, logits)


def _adapter_sites(shape: Architecture, decoder_module: str) -> list[dict[str, tuple[int, Shape]]]:
    """In the order of `decoder.SITES`, layer after layer: each module's first column, and its shape."""
    hidden, mlp = shape.hidden_size, shape.mlp_size
    queries, keys = shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    sites = (
        {
            "self_attn.q_proj": (0, Shape(queries, hidden)),
            "self_attn.k_proj": (queries, Shape(keys, hidden)),
            "self_attn.v_proj": (queries + keys, Shape(keys, hidden)),
        },
        {"self_attn.o_proj": (0, Shape(hidden, queries))},
        {"mlp.gate_proj": (0, Shape(mlp, hidden)), "mlp.up_proj": (round_up(mlp, PANEL), Shape(mlp, hidden))},
        {"mlp.down_proj": (0, Shape(hidden, mlp))},
    )
    return [
        {f"{decoder_module}.layers.{layer}.{module}": place for module, place in site.items()}
        for layer in range(shape.layers)
        for site in sites
    ]
