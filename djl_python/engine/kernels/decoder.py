"""One step of a Llama-family decoder, from token ids to logits, in a single call."""

import math
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.attention import Pages, Scratch, attend, remember
from djl_python.engine.kernels.compiler import entry_point, kernel
from djl_python.engine.kernels.host import LANES
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.panels import ADD, OVERWRITE
from djl_python.engine.kernels.projection import Packed, project, project_gated, read_column
from djl_python.engine.kernels.team import Member, join, phase
from djl_python.engine.kernels.vectors import broadcast, fma, lane_sum, load


class Model(NamedTuple):
    """Weights and constants. Arrays from `windows` on have a leading layer axis; an absent one has no columns."""

    query_heads: int
    epsilon: float
    rotary_frequencies: Floats
    rotary_scale: float
    embedding: Packed
    final_norm: Floats
    unembedding: Packed
    windows: Integers
    attention_norm: Floats
    qkv: Packed
    qkv_bias: Floats
    query_norm: Floats
    key_norm: Floats
    attention_out: Packed
    attention_out_bias: Floats
    mlp_norm: Floats
    gate_up: Packed
    gate_up_bias: Floats
    down: Packed
    down_bias: Floats


class Batch(NamedTuple):
    """The step's tokens, one to a row, sequence after sequence."""

    tokens: Integers
    positions: Integers
    table_starts: Integers  # where each row's block table begins in `tables`
    tables: Integers
    span_starts: Integers  # first row of each attention span, then the row count
    logit_rows: Integers


class Activations(NamedTuple):
    """Each array is `[rows, width]`, but `spare`, which has one such for each thread."""

    hidden: Floats
    normed: Floats
    rotation: Floats  # cosines, then sines
    qkv: Floats
    attended: Floats
    gated: Floats
    spare: Floats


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
def _normalize(member: Member, hidden: Floats, weight: Floats, epsilon: float, normed: Floats) -> None:
    for row in phase(member, len(normed)):
        _rms_norm(hidden[row], weight, epsilon, normed[row])


@kernel
def _embed(member: Member, model: Model, batch: Batch, state: Activations) -> None:
    half = len(model.rotary_frequencies)
    for row in phase(member, len(batch.tokens)):
        read_column(model.embedding, batch.tokens[row], state.spare[member.rank, 0], state.hidden[row])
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
def _place(member: Member, model: Model, layer: int, pages: Pages, batch: Batch, state: Activations) -> None:
    """Give queries and keys their positions, and write keys and values to their pages."""
    kv_heads, size = pages.keys.shape[2], pages.keys.shape[4]
    query_scale = np.float32(1.0 / math.sqrt(size))
    for row in phase(member, len(batch.tokens)):
        qkv, rotation, table = state.qkv[row], state.rotation[row], batch.tables[batch.table_starts[row] :]
        for head in range(model.query_heads):
            _rotate(qkv[head * size :], model.query_norm[layer], model.epsilon, rotation, query_scale)
        for head in range(kv_heads):
            key = qkv[(model.query_heads + head) * size :]
            _rotate(key, model.key_norm[layer], model.epsilon, rotation, np.float32(1.0))
            remember(pages, layer, head, table, batch.positions[row], key, key[kv_heads * size :])


@entry_point
def forward(
    member: Member, model: Model, pages: Pages, batch: Batch, state: Activations, scratch: Scratch, logits: Floats
) -> None:
    rows, kv_heads, spans = len(batch.tokens), pages.keys.shape[2], len(batch.span_starts) - 1
    hidden, normed, attended, gated = state.hidden, state.normed[:rows], state.attended[:rows], state.gated[:rows]

    _embed(member, model, batch, state)
    for layer in range(len(model.windows)):
        _normalize(member, hidden, model.attention_norm[layer], model.epsilon, normed)
        project(member, normed, model.qkv[layer], model.qkv_bias[layer], state.qkv, OVERWRITE)
        _place(member, model, layer, pages, batch, state)

        for task in phase(member, kv_heads * spans):
            head, span = divmod(task, spans)
            first, end = batch.span_starts[span], batch.span_starts[span + 1]
            table, position = batch.tables[batch.table_starts[first] :], batch.positions[first]
            window, group = model.windows[layer], model.query_heads // kv_heads
            queries, results = state.qkv[first:end], attended[first:end]
            attend(pages, layer, head, table, position, window, 0, group, queries, results, scratch, member.rank)
        project(member, attended, model.attention_out[layer], model.attention_out_bias[layer], hidden, ADD)

        _normalize(member, hidden, model.mlp_norm[layer], model.epsilon, normed)
        project_gated(member, normed, model.gate_up[layer], model.gate_up_bias[layer], state.spare[member.rank], gated)
        project(member, gated, model.down[layer], model.down_bias[layer], hidden, ADD)

    for row in phase(member, len(logits)):
        _rms_norm(hidden[batch.logit_rows[row]], model.final_norm, model.epsilon, normed[row])
    no_bias = model.final_norm[:0]
    project(member, normed[: len(logits)], model.unembedding, no_bias, logits, OVERWRITE)
    join(member)
