"""The Llama family on our CPU kernels."""

from collections.abc import Callable

import numpy as np

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels import attention, decoder
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, give_back, round_up
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.team import Team
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.runners.llama_family import read_architecture
from djl_python.engine.runners.packing import pack_model
from djl_python.engine.sequence import Chunk, Sequence


class KernelRunner:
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
        self._shape = shape = read_architecture(checkpoint.config)
        self._model = pack_model(checkpoint.tensors, shape, quantizes, report)
        self._team = team
        self._quantizes = quantizes
        self.vocab_size = shape.vocab_size
        self.context_length = shape.context_length
        self.reserve(1)
        self.kv_bytes_per_token = sum(pages.nbytes for pages in self._pages) // attention.BLOCK_TOKENS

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
            gated=rows(shape.mlp_size),
            spare=allocate(team.size, BLOCK_ROWS, PANEL),
            codes=allocate(step_tokens, code_bytes, dtype=np.int8) if quantizes else None,
        )
        group = shape.query_heads // shape.kv_heads
        self._span_tokens = max(1, attention.SPAN_ROWS // group)
        self._scratch = attention.allocate_scratch(team.size, group, shape.head_size)

    @property
    def progress(self) -> int:
        return self._team.tasks_done

    def reserve(self, blocks: int) -> None:
        shape = self._shape
        self._pages = attention.allocate_pages(blocks, shape.layers, shape.kv_heads, shape.head_size, self._quantizes)

    def give_back(self, block: int) -> None:
        for pages in self._pages:
            give_back(pages, block)

    def fork(self, leader: Sequence, follower: Sequence) -> None:
        index, filled = divmod(leader.computed, attention.BLOCK_TOKENS)
        for pages in self._pages if filled else ():
            pages[follower.blocks[index]] = pages[leader.blocks[index]]

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        batch = self._pack(chunks)
        self._team.run(decoder.forward, self._model, self._pages, batch, self._activations, self._scratch, logits)

    def _pack(self, chunks: list[Chunk]) -> decoder.Batch:
        columns: list[list[int]] = [[] for _ in decoder.Batch._fields]
        tokens, positions, table_starts, tables, spans, logit_rows, logit_spans = columns
        for chunk in chunks:
            first_row = len(tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(tokens) - first_row)
            table_starts += [len(tables)] * (len(tokens) - first_row)
            tables += chunk.sequence.blocks
            wanted = range(len(tokens) - len(chunk.logit_positions), len(tokens))
            spans += self._spans(range(first_row, len(tokens)), first_row)
            logit_spans += self._spans(wanted, len(logit_rows))
            logit_rows += wanted
        return decoder.Batch(*(np.array(column, np.int64) for column in columns))

    def _spans(self, rows: range, first_result: int) -> list[int]:
        return [
            field
            for first in rows[:: self._span_tokens]
            for field in (first, min(first + self._span_tokens, rows.stop), first_result + first - rows.start)
        ]
