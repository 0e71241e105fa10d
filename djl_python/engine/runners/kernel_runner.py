"""The Llama family on our CPU kernels."""

from collections.abc import Callable

import numpy as np

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels import attention, decoder
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, round_up
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.llama_family import read_architecture
from djl_python.engine.runners.packing import pack_model
from djl_python.engine.sequence import Chunk, Sequence


class KernelRunner:
    name = "CPU kernels"
    shares_blocks = True
    splits_prompts = True

    def __init__(self, checkpoint: Checkpoint, team: Team, step_tokens: int, report: Callable[[str], None]) -> None:
        self._shape = shape = read_architecture(checkpoint.config)
        self._model = pack_model(checkpoint.tensors, shape, report)
        self._team = team
        self.vocab_size = shape.vocab_size
        self.context_length = shape.context_length
        self.kv_bytes_per_token = (
            4 * shape.layers * shape.kv_heads * (shape.head_size + round_up(shape.head_size, PANEL))
        )

        def rows(width: int) -> Floats:
            # The spare panel keeps rows of a power-of-two width from competing for the same cache sets.
            return allocate(step_tokens, round_up(width, PANEL) + PANEL)

        self._activations = decoder.Activations(
            hidden=rows(shape.hidden_size),
            normed=rows(shape.hidden_size),
            rotation=allocate(step_tokens, shape.head_size),
            qkv=rows((shape.query_heads + 2 * shape.kv_heads) * shape.head_size),
            attended=rows(shape.query_heads * shape.head_size),
            gated=rows(shape.mlp_size),
            spare=allocate(team.size, BLOCK_ROWS, PANEL),
        )
        group = shape.query_heads // shape.kv_heads
        self._span_tokens = max(1, attention.SPAN_ROWS // group)
        self._scratch = attention.allocate_scratch(team.size, group, shape.head_size)
        self.reserve(0)

    @property
    def progress(self) -> int:
        return self._team.tasks_done

    def reserve(self, blocks: int) -> None:
        self._pages = attention.allocate_pages(blocks, self._shape.layers, self._shape.kv_heads, self._shape.head_size)

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        index, filled = divmod(leader.computed, attention.BLOCK_TOKENS)
        for pages in self._pages if filled else ():
            pages[follower.blocks[index]] = pages[leader.blocks[index]]

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        batch = self._pack(chunks)
        self._team.run(decoder.forward, self._model, self._pages, batch, self._activations, self._scratch, logits)

    def _pack(self, chunks: list[Chunk]) -> decoder.Batch:
        columns: list[list[int]] = [[] for _ in decoder.Batch._fields]
        tokens, positions, table_starts, tables, span_starts, logit_rows = columns
        for chunk in chunks:
            first_row = len(tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.end)
            table_starts += [len(tables)] * (chunk.end - chunk.start)
            tables += chunk.sequence.blocks
            span_starts += range(first_row, len(tokens), self._span_tokens)
            logit_rows += range(len(tokens) - len(chunk.logit_positions), len(tokens))
        span_starts.append(len(tokens))
        return decoder.Batch(*(np.array(column, np.int64) for column in columns))
