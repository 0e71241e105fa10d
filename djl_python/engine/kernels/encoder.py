"""A BERT-family encoder over inputs that lie end to end with no padding, in a single call."""

import math
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.activations import GELU, Activation
from djl_python.engine.kernels.attention import Pages, Scratch, attend, write_kv
from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.norms import layer_norm
from djl_python.engine.kernels.panels import ADD, OVERWRITE
from djl_python.engine.kernels.projection import Product, project, project_activated
from djl_python.engine.kernels.thread_pool import PoolThread, join, phase

_GELU = Activation(GELU)


class EncoderWeights(NamedTuple):
    """A norm is `[2, width]`: weight and bias. The fields from `qkv` on are stacks of layers."""

    epsilon: float
    embedding_norm: Floats
    qkv: Product
    attention_out: Product
    attention_norm: Floats
    up: Product
    down: Product
    mlp_norm: Floats


class EncoderBatch(NamedTuple):
    """The first three have an entry for each token."""

    positions: Integers
    lengths: Integers  # of the token's input
    first_blocks: Integers  # an input's blocks follow one another
    blocks: Integers  # 0, 1, 2, ...
    span_starts: Integers  # first row of each attention span, then the row count


class EncoderBuffers(NamedTuple):
    hidden: Floats
    qkv: Floats
    attended: Floats
    inner: Floats
    spare: Floats  # one for each thread


@kernel
def _layer_norm(thread: PoolThread, hidden: Floats, norm: Floats, epsilon: float) -> None:
    for row in phase(thread, len(hidden)):
        layer_norm(hidden[row], norm[0], norm[1], epsilon, hidden[row])


@entry_point
def encode(
    thread: PoolThread,
    model: EncoderWeights,
    pages: Pages,
    batch: EncoderBatch,
    state: EncoderBuffers,
    scratch: Scratch,
) -> None:
    """From summed embeddings in `state.hidden` to the last layer's output there. Each layer overwrites the pages."""
    rows, heads, size, spans = (
        len(batch.positions),
        pages.keys.shape[2],
        pages.keys.shape[4],
        len(batch.span_starts) - 1,
    )
    hidden, attended, inner = state.hidden[:rows], state.attended[:rows], state.inner[:rows]
    query_scale, only, group = np.float32(1.0 / math.sqrt(size)), 0, 1  # the pages have only one layer

    _layer_norm(thread, hidden, model.embedding_norm, model.epsilon)
    for layer in range(len(model.mlp_norm)):
        project(thread, hidden, model.qkv, layer, state.qkv, OVERWRITE)
        for row in phase(thread, rows):
            qkv, table = state.qkv[row], batch.blocks[batch.first_blocks[row] :]
            for column in range(heads * size):
                qkv[column] *= query_scale
            for head in range(heads):
                key = qkv[(heads + head) * size :]
                write_kv(pages, only, head, table, batch.positions[row], key, key[heads * size :])

        for task in phase(thread, spans * heads):
            span, head = divmod(task, heads)
            first, end = batch.span_starts[span], batch.span_starts[span + 1]
            table, start = batch.blocks[batch.first_blocks[first] :], batch.positions[first]
            inputs, outputs, length, rank = state.qkv[first:end], attended[first:end], batch.lengths[first], thread.rank
            attend(pages, only, head, table, table, start, length, length, None, group, inputs, outputs, scratch, rank)
        project(thread, attended, model.attention_out, layer, hidden, ADD)
        _layer_norm(thread, hidden, model.attention_norm[layer], model.epsilon)

        project_activated(thread, hidden, model.up, layer, _GELU, inner[:0], state.spare[thread.rank], inner)
        project(thread, inner, model.down, layer, hidden, ADD)
        _layer_norm(thread, hidden, model.mlp_norm[layer], model.epsilon)
    join(thread)
