"""Operations for a whole decoder: embeddings, branch after branch, and logits."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from djl_python.engine.kernels.memory import Floats, allocate_rows
from djl_python.engine.kernels.operations import products, rowwise
from djl_python.engine.kernels.operations.rowwise import ADD, COPY, Runs
from djl_python.engine.kernels.projection import bind_column_reader
from djl_python.engine.models import description
from djl_python.engine.models.description import (
    Branch,
    Decoder,
    DeepStack,
    Layer,
    Norm,
    PerLayerInputs,
    Rescale,
    find_all,
)
from djl_python.engine.program import attention, feed_forward, recurrence
from djl_python.engine.program.builder import Builder, KernelCall, Program
from djl_python.engine.weights.linear import Linear

_NO_ROWS: Floats = np.zeros((0, 0), np.float32)

# Each writes a part's output for a source to a target, or adds it there.
_LOWERINGS: dict[type, Callable[[Builder, Any, Floats, Floats, bool], None]] = {
    description.Attention: attention.lower_attention,
    description.CrossAttention: attention.lower_cross_attention,
    description.LatentAttention: attention.lower_latent_attention,
    description.ShortConvolution: recurrence.lower_short_convolution,
    description.Recurrence: recurrence.lower_recurrence,
    description.Mlp: feed_forward.lower_mlp,
    description.Experts: feed_forward.lower_experts,
}
_READING_FIRST = (
    description.Attention,
    description.CrossAttention,
    description.Mlp,
)  # so they may overwrite their source


class Lowered(NamedTuple):
    program: Program
    hidden: Floats  # the caller writes images' embeddings here
    given_states: Floats  # an MTP head's other input
    states: Floats  # each row's last hidden state, but only after `program_with_states`
    program_with_states: Program


def lower_decoder(build: Builder, decoder: Decoder) -> Lowered:
    width = decoder.embedding.inputs
    given_states, states = (
        allocate_rows(build.limits.step_tokens, width),
        allocate_rows(build.limits.step_tokens, width),
    )
    hidden = lower_without_head(build, decoder, given_states)
    layers = build.take_all()
    build.project(decoder.head, hidden, products.LOGITS, is_adaptable=False)
    if decoder.logit_scale != 1 or decoder.logit_cap:
        record = rowwise.ScaleLogits(decoder.head.outputs, decoder.logit_scale, float(decoder.logit_cap or 0))
        build.emit(rowwise.scale_logits, record)
    copy = KernelCall(rowwise.combine, rowwise.Combine(COPY, Runs(hidden), Runs(states), width))
    keep = KernelCall(rowwise.keep_logit_rows, rowwise.KeepLogitRows(hidden))
    with_states = Program([*layers, copy, keep], build.take_all()[len(layers) :])
    return Lowered(build.finish(), hidden, given_states, states, with_states)


def lower_source(build: Builder, decoder: Decoder) -> tuple[Program, Floats]:
    """After the decoder: a program that writes the keys and values of an encoder's output, and the buffer for that."""
    known, encoded = len(build.take_all()), build.rows("encoded", decoder.embedding.inputs)
    for mixer in find_all(description.CrossAttention, decoder.layers):
        attention.lower_cross_kv(build, mixer, encoded)
    return Program(build.take_all()[known:], []), encoded


def lower_without_head(build: Builder, decoder: Decoder, given_states: Floats = _NO_ROWS) -> Floats:
    """Returns the buffer of the hidden state."""
    width = decoder.embedding.inputs
    hidden = _embed(build, decoder.embedding, "hidden", decoder.embedding_scale)
    if decoder.positions:
        build.combine(ADD, Runs(_embed(build, decoder.positions, "positions", by_position=True)), Runs(hidden), width)
    if decoder.per_layer_inputs:
        build.per_layer_inputs = _mix_per_layer_inputs(build, decoder.per_layer_inputs, hidden)
    if stacked := sum(isinstance(layer, DeepStack) for layer in decoder.layers):
        build.deep_stack = build.rows("deep stack", stacked * width)
    if fusion := decoder.fusion:
        both = build.rows("embedding and state", 2 * width)
        build.normalize(fusion.embedding_norm, Runs(hidden), Runs(both))
        build.normalize(fusion.state_norm, Runs(given_states), Runs(both, width))
        build.project(fusion.projection, both, hidden)
    build.mark_cache_write()
    lower_layers(build, decoder.layers, width, hidden)
    return hidden


def lower_layers(build: Builder, layers: Iterable[Layer], width: int, hidden: Floats) -> None:
    for layer in layers:
        if isinstance(layer, Norm):
            build.normalize(layer, Runs(hidden))
        elif isinstance(layer, DeepStack):
            build.combine(ADD, Runs(build.deep_stack, layer.index * width), Runs(hidden), width)
        elif isinstance(layer, Rescale):
            factor = build.floats(layer.factor, 1)[0] if isinstance(layer.factor, str) else layer.factor
            build.scale(hidden, width, factor)
        else:
            _lower_branch(build, layer, width, hidden, hidden, True)


def _lower_branch(
    build: Builder, branch: Branch, width: int, source: Floats, target: Floats, adds: bool, depth: int = 0
) -> None:
    inputs = build.normalized(branch.before, source, ("normed", depth))
    reads_first = len(branch.parts) == 1 and isinstance(branch.parts[0], _READING_FIRST)
    is_direct = (inputs is not target or reads_first) and not branch.after and branch.scale == 1
    total = target if is_direct else build.rows(("branch", depth), width)
    for index, part in enumerate(branch.parts):
        has_sum = index > 0 or (is_direct and adds)
        if isinstance(part, Branch):
            _lower_branch(build, part, width, inputs, total, has_sum, depth + 1)
        else:
            _LOWERINGS[type(part)](build, part, inputs, total, has_sum)
    if branch.after:
        build.normalize(branch.after, Runs(total))
    if not is_direct:
        build.combine(ADD if adds else COPY, Runs(total), Runs(target), width, branch.scale)


def _embed(build: Builder, table: Linear, use: str, scale: float = 1.0, by_position: bool = False) -> Floats:
    target = build.rows(use, table.inputs)
    read_column = bind_column_reader(*build.matrices[table])
    build.emit(rowwise.embed, rowwise.ReadEmbeddings(read_column, int(by_position), scale, table.inputs, target))
    return target


def _mix_per_layer_inputs(build: Builder, inputs: PerLayerInputs, hidden: Floats) -> Floats:
    width = inputs.table.inputs
    own = _embed(build, inputs.table, "own embeddings", math.sqrt(inputs.norm.size))
    mixed = build.project(inputs.projection, hidden, build.rows("per-layer inputs", width))
    build.scale(mixed, width, inputs.projection.inputs**-0.5)
    build.normalize(inputs.norm, Runs(mixed), width=width)
    build.combine(ADD, Runs(own), Runs(mixed), width)
    build.scale(mixed, width, 2**-0.5)
    return mixed
