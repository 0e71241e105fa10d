"""The Llama family on our CPU kernels."""

import numpy as np

from djl_python.engine.kernels import attention, decoder
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, round_up
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.kernels.tiles import GROUP, GROUP_BYTES
from djl_python.engine.models.llama import adapter_sites, pack_model, read_architecture
from djl_python.engine.models.vision_language import find_decoder
from djl_python.engine.runner import Runner
from djl_python.engine.runners.step_layout import AdapterSites, image_rows, lay_out
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report


class KernelRunner(Runner):
    name = "CPU kernels"
    shares_blocks = True
    splits_prompts = True

    def __init__(
        self, checkpoint: Checkpoint, thread_pool: ThreadPool, step_tokens: int, report: Report, quantizes: bool = False
    ) -> None:
        stored = find_decoder(checkpoint)
        self._shape = shape = read_architecture(stored.config)
        self._model = pack_model(stored.tensors, shape, quantizes, report)
        self._threads = thread_pool
        self._quantizes = quantizes
        self.vocab_size = shape.vocab_size
        self.context_length = shape.context_length
        self.reserve(1)
        self.kv_bytes_per_token = self._pages.bytes_per_token

        def rows(width: int) -> Floats:
            return allocate_rows(step_tokens, round_up(width, GROUP))

        queries = shape.query_heads * shape.head_size
        quantized_bytes = round_up(max(shape.hidden_size, queries, shape.mlp_size), GROUP) // GROUP * GROUP_BYTES
        self._activations = decoder.DecoderBuffers(
            hidden=rows(shape.hidden_size),
            normed=rows(shape.hidden_size),
            rotation=allocate(step_tokens, shape.head_size),
            qkv=rows(queries + 2 * shape.kv_heads * shape.head_size),
            attended=rows(queries),
            additions=allocate(step_tokens, 2 * round_up(shape.mlp_size, PANEL)),
            gated=rows(shape.mlp_size),
            spare=allocate(thread_pool.size, BLOCK_ROWS, PANEL),
            quantized=allocate(step_tokens, quantized_bytes, dtype=np.int8) if quantizes else None,
        )
        self._group = shape.query_heads // shape.kv_heads
        self._scratch = attention.allocate_scratch(thread_pool.size, self._group, shape.head_size)
        self._sites = AdapterSites(adapter_sites(shape, stored.module), thread_pool.size)
        self.adaptable = self._sites.shapes

    @property
    def progress(self) -> int:
        return self._threads.tasks_done

    def reserve(self, blocks: int) -> None:
        shape = self._shape
        self._pages = attention.allocate_pages(blocks, shape.layers, shape.kv_heads, shape.head_size, self._quantizes)

    def give_back(self, block: int) -> None:
        self._pages.give_back(block)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        self._pages.copy_unshared(leader.blocks, follower.blocks, leader.num_computed)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        batch = lay_out(chunks, max(1, attention.SPAN_ROWS // self._group))
        for rows, embeddings in image_rows(chunks):
            batch.tokens[rows], self._activations.hidden[rows, : self._shape.hidden_size] = decoder.EMBEDDED, embeddings
        step = (
            batch,
            self._sites.lay_out((chunk.sequence.lora, chunk.rows) for chunk in chunks),
            self._sites.lay_out((chunk.sequence.lora, len(chunk.logit_positions)) for chunk in chunks),
        )
        self._threads.run(decoder.forward, self._model, self._pages, *step, self._activations, self._scratch, logits)
