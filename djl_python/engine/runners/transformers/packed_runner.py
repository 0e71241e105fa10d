"""Any decoder that uses transformers' attention interface: all of a step's tokens in one pass, over our pages."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels import attention, layers, page_products
from djl_python.engine.kernels.attention import AttentionSpec, SoftmaxOptions
from djl_python.engine.kernels.compiler import specialize
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT, PANEL
from djl_python.engine.kernels.memory import Floats, allocate
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.pages import BLOCK_TOKENS, Pages
from djl_python.engine.kernels.thread_pool import ANY_THREAD, ThreadPool
from djl_python.engine.program.cache_memory import PageMemory
from djl_python.engine.runners.step_layout import lay_out
from djl_python.engine.runners.transformers.attention_interface import AttentionCall, attending
from djl_python.engine.runners.transformers.batching_check import survey_attention
from djl_python.engine.runners.transformers.model import Extras, TorchModel, TorchRunner
from djl_python.engine.sequence import Chunk, TokenSequence


class _Heads(NamedTuple):
    """Layers that agree on these share their pages."""

    number: int  # of keys and values
    size: int  # the wider of the two


class _Layer(NamedTuple):
    heads: _Heads
    spec: AttentionSpec
    softmax: SoftmaxOptions


class PackedRunner(TorchRunner):
    name = "transformers, packed"

    def __init__(self, model: TorchModel, thread_pool: ThreadPool) -> None:
        super().__init__(model)
        self._threads = thread_pool
        self._memory = PageMemory("float32")
        self._layers = _describe_layers(model, self._memory)
        self._group = max(layer.spec.query_heads // layer.heads.number for layer in self._layers)
        widest = max(layer.heads.size for layer in self._layers)
        self._scratch = page_products.allocate_scratch(thread_pool.size, self._group, widest)
        self.reserve(1)
        self.kv_bytes_per_token = self._memory.block_bytes // BLOCK_TOKENS
        (heads, spec, softmax), rows = self._layers[0], allocate(1, 1)
        examples = *self._pages(heads), spec, softmax, lay_out([], 1), rows, rows, self._scratch
        self._kernel = specialize(layers.attention, ANY_THREAD, *examples)

    def reserve(self, blocks: int) -> None:
        self._memory.reserve(blocks)

    def give_back(self, block: int) -> None:
        self._memory.give_back(block)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        self._memory.copy_unshared(leader.blocks, follower.blocks, leader.num_computed)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        batch = lay_out(chunks, max(1, page_products.SPAN_ROWS // self._group))
        tokens, positions, wanted = torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions), batch.logit_rows
        kept = {"logits_to_keep": torch.from_numpy(wanted)} if "logits_to_keep" in self.model.accepted else {}
        with attending(self.model.config, functools.partial(self._attend, batch, iter(self._layers))):
            output = self.model.run(
                Extras.of(chunks), input_ids=tokens[None], position_ids=positions[None], use_cache=False, **kept
            )
        logits[:, : self.vocab_size] = output.logits.numpy()[0, slice(None) if kept else wanted, : self.vocab_size]

    def _pages(self, heads: _Heads) -> tuple[Pages, page_products.PageProducts]:
        return self._memory.pages[heads], self._memory.products[heads]

    def _attend(self, batch: PagedBatch, remaining: Iterator[_Layer], call: AttentionCall) -> torch.Tensor:
        heads, spec, softmax = next(remaining)
        rows, first_key, first_value = len(batch.tokens), spec.query_heads, spec.query_heads + heads.number
        # Narrower heads are padded with zeros, and the kernel reads up to a panel past the last.
        qkv = np.zeros((rows, first_value + heads.number + -(-PANEL // heads.size), heads.size), np.float32)
        queries, keys, values = (each.numpy()[0].swapaxes(0, 1) for each in (call.queries, call.keys, call.values))
        np.multiply(queries, call.scale, out=qkv[:, :first_key, : queries.shape[2]])
        qkv[:, first_key:first_value, : keys.shape[2]] = keys
        qkv[:, first_value : first_value + heads.number, : values.shape[2]] = values
        attended = np.empty((rows, spec.query_heads, heads.size), np.float32)
        arrays = qkv.reshape(rows, -1), attended.reshape(rows, -1), self._scratch
        self._threads.run(self._kernel, *self._pages(heads), spec, softmax, batch, *arrays)
        return torch.from_numpy(np.ascontiguousarray(attended[None, :, :, : values.shape[2]]))


def _describe_layers(model: TorchModel, memory: PageMemory) -> list[_Layer]:
    if not HAS_VECTOR_UNIT:
        raise Unsupported("this CPU has neither AVX2 nor NEON")
    found: list[_Layer] = []
    for call in survey_attention(model):
        heads = _Heads(call.keys.shape[1], max(call.keys.shape[3], call.values.shape[3]))
        spec = AttentionSpec(memory.add_layer(heads), call.queries.shape[1], call.window or attention.NO_WINDOW)
        sinks = np.array([] if call.sinks is None else call.sinks.flatten().tolist(), np.float32)
        found.append(_Layer(heads, spec, SoftmaxOptions(float(call.cap or 0), sinks, sinks[:0])))
    return found
