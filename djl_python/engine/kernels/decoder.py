"""One step of a Llama-family decoder, from token ids to logits, in a single call."""

import math
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.attention import Pages, Scratch, write_kv
from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.low_rank import LowRank, add_low_rank
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.paged import AttentionSpec, PagedBatch, attend_spans
from djl_python.engine.kernels.panels import ADD, OVERWRITE
from djl_python.engine.kernels.projection import ONLY_LAYER, Matrices, project, project_gated, read_column
from djl_python.engine.kernels.quantization import QuantizedRows
from djl_python.engine.kernels.thread_pool import PoolThread, join, phase
from djl_python.engine.kernels.vectors import broadcast, fma, lane_sum, load, store

EMBEDDED = -1  # as a token: the caller has written its embedding to `hidden`

# Each layer has these sites for adapters, in this order.
SITES = QKV, ATTENTION_OUT, GATE_UP, DOWN = range(4)
_SITE_COUNT = len(SITES)


class DecoderWeights(NamedTuple):
    """Weights and constants. Arrays from `windows` on have a leading layer axis; an absent one has no columns."""

    query_heads: int
    epsilon: float
    rotary_frequencies: Floats
    rotary_scale: float
    embedding: Matrices
    final_norm: Floats
    unembedding: Matrices
    windows: Integers
    attention_norm: Floats
    qkv: Matrices
    query_norm: Floats
    key_norm: Floats
    attention_out: Matrices
    mlp_norm: Floats
    gate_up: Matrices
    down: Matrices


class DecoderBuffers(NamedTuple):
    """Each array is `[rows, width]`, but `spare`, which has one such for each thread."""

    hidden: Floats
    normed: Floats
    rotation: Floats  # cosines, then sines
    qkv: Floats
    attended: Floats
    additions: Floats  # of adapters, to gate and up
    gated: Floats
    spare: Floats
    quantized: QuantizedRows | None  # the next product's inputs, if the weights are int8


@kernel
def _rms_norm(source: Floats, weight: Floats, epsilon: float, target: Floats) -> None:
    size = len(weight)
    whole = size - size % LANES
    squares = broadcast(0.0)
    for index in range(0, whole, LANES):
        squares = fma(load(source, index), load(source, index), squares)
    total = lane_sum(squares)
    for index in range(whole, size):
        total += source[index] * source[index]
    scale = np.float32(1.0 / math.sqrt(total / size + epsilon))
    for index in range(size):
        target[index] = source[index] * scale * weight[index]


@kernel
def _normalize(thread: PoolThread, hidden: Floats, weight: Floats, epsilon: float, normed: Floats) -> None:
    for row in phase(thread, len(normed)):
        _rms_norm(hidden[row], weight, epsilon, normed[row])


@kernel
def _embed(thread: PoolThread, model: DecoderWeights, batch: PagedBatch, state: DecoderBuffers) -> None:
    half = len(model.rotary_frequencies)
    for row in phase(thread, len(batch.tokens)):
        token = batch.tokens[row]
        if token != EMBEDDED:
            read_column(model.embedding, token, state.quantized, state.spare[thread.rank, 0], state.hidden[row])
        for index in range(half):
            # The angle is rounded to float32, as it was in training.
            angle = np.float64(np.float32(batch.positions[row]) * model.rotary_frequencies[index])
            state.rotation[row, index] = math.cos(angle) * model.rotary_scale
            state.rotation[row, half + index] = math.sin(angle) * model.rotary_scale


@kernel
def _rotate(head: Floats, norm: Floats, epsilon: float, rotation: Floats, scale: np.float32) -> None:
    if len(norm):
        _rms_norm(head, norm, epsilon, head)
    half = len(rotation) // 2
    lows, highs, sines = head[:half], head[half:], rotation[half:]
    for index in range(half):
        low, high = lows[index], highs[index]
        lows[index] = (low * rotation[index] - high * sines[index]) * scale
        highs[index] = (high * rotation[index] + low * sines[index]) * scale


@kernel
def _place(
    thread: PoolThread, model: DecoderWeights, layer: int, pages: Pages, batch: PagedBatch, state: DecoderBuffers
) -> None:
    """Give queries and keys their positions, and write keys and values to their pages."""
    kv_heads, size = pages.keys.shape[2], pages.keys.shape[4]
    query_scale = np.float32(1.0 / math.sqrt(size))
    for row in phase(thread, len(batch.tokens)):
        qkv, rotation, table = state.qkv[row], state.rotation[row], batch.tables[batch.table_starts[row] :]
        for head in range(model.query_heads):
            _rotate(qkv[head * size :], model.query_norm[layer], model.epsilon, rotation, query_scale)
        for head in range(kv_heads):
            key = qkv[(model.query_heads + head) * size :]
            _rotate(key, model.key_norm[layer], model.epsilon, rotation, np.float32(1.0))
            write_kv(pages, layer, head, table, batch.positions[row], key, key[kv_heads * size :])


@kernel
def _keep_rows(thread: PoolThread, kept: Integers, hidden: Floats) -> None:
    """Move them to the top. They rise, so one thread can do that in place."""
    for _ in phase(thread, 1):
        for row in range(len(kept)):
            source, target = hidden[kept[row]], hidden[row]
            for index in range(0, len(target), LANES):
                store(target, index, load(source, index))


@entry_point
def forward(
    thread: PoolThread,
    model: DecoderWeights,
    pages: Pages,
    batch: PagedBatch,
    adapters: LowRank,
    logit_adapters: LowRank,
    state: DecoderBuffers,
    scratch: Scratch,
    logits: Floats,
) -> None:
    """`logit_adapters` are those of the rows that yield logits, once these are alone."""
    rows, spans, layers = len(batch.tokens), batch.spans, len(model.windows)
    hidden, normed, quantized, spare = state.hidden, state.normed, state.quantized, state.spare[thread.rank]
    additions = state.additions[: rows if len(adapters.tiles) else 0]

    _embed(thread, model, batch, state)
    for layer in range(layers):
        site = layer * _SITE_COUNT
        _normalize(thread, hidden, model.attention_norm[layer], model.epsilon, normed[:rows])
        project(thread, normed[:rows], quantized, model.qkv, layer, state.qkv, OVERWRITE)
        add_low_rank(thread, normed, adapters, site + QKV, state.qkv)
        _place(thread, model, layer, pages, batch, state)
        if layer == layers - 1:  # the other rows have now left all their keys and values
            rows, spans, adapters = len(logits), batch.logit_spans, logit_adapters
            _keep_rows(thread, batch.logit_rows, hidden)
        spec = AttentionSpec(layer, model.query_heads, model.windows[layer])
        attend_spans(thread, pages, spec, None, batch, spans, state.qkv, state.attended, scratch)
        project(thread, state.attended[:rows], quantized, model.attention_out, layer, hidden, ADD)
        add_low_rank(thread, state.attended, adapters, site + ATTENTION_OUT, hidden)

        _normalize(thread, hidden, model.mlp_norm[layer], model.epsilon, normed[:rows])
        add_low_rank(thread, normed, adapters, site + GATE_UP, additions)
        project_gated(thread, normed[:rows], quantized, model.gate_up, layer, additions, spare, state.gated)
        project(thread, state.gated[:rows], quantized, model.down, layer, hidden, ADD)
        add_low_rank(thread, state.gated, adapters, site + DOWN, hidden)

    _normalize(thread, hidden, model.final_norm, model.epsilon, normed[:rows])
    project(thread, normed[:rows], quantized, model.unembedding, ONLY_LAYER, logits, OVERWRITE)
    join(thread)
