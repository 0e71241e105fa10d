"""Operations for attention layers."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.activations import SIGMOID
from djl_python.engine.kernels.attention import NO_WINDOW, AttentionSpec, SoftmaxOptions
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.operations import attention, products
from djl_python.engine.kernels.operations.rowwise import CLAMP, COPY, MULTIPLY, Runs
from djl_python.engine.kernels.page_products import allocate_scratch
from djl_python.engine.kernels.projection import BLOCK_ROWS
from djl_python.engine.kernels.split_attention import allocate_partials
from djl_python.engine.models.description import Attention, CrossAttention, LatentAttention, RelativeBias, Rope
from djl_python.engine.program.builder import UNLINKED, Builder
from djl_python.engine.program.cache_memory import HeadShape, PageMemory
from djl_python.engine.weights.linear import Linear

_NOTHING: Floats = np.zeros(0, np.float32)


class _LayerPages(NamedTuple):
    memory: PageMemory
    is_windowed: int
    shape: HeadShape
    layer: int


def lower_attention(build: Builder, mixer: Attention, source: Floats, target: Floats, adds: bool) -> None:
    queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
    first_key = queries * (1 + mixer.has_output_gate)
    qkv = build.project(mixer.qkv, source, build.rows("qkv", first_key + 2 * keys))
    for norm, column, width in (
        (mixer.query_norm, 0, queries),
        (mixer.key_norm, first_key, keys),
        (mixer.value_norm, first_key + keys, keys),
    ):
        if norm:
            build.normalize(norm, Runs(qkv, column), width=width)
    if mixer.clip:
        build.combine(CLAMP, Runs(qkv), Runs(qkv), mixer.qkv.outputs, mixer.clip)
    attended = _attend(build, mixer, qkv, first_key, first_key + keys)
    if mixer.has_output_gate:
        build.combine(MULTIPLY, Runs(qkv, queries), Runs(attended), queries, activation=SIGMOID)
    build.project(mixer.out, attended, target, adds)


def lower_cross_attention(build: Builder, mixer: CrossAttention, source: Floats, target: Floats, adds: bool) -> None:
    queries = build.project(mixer.queries, source, build.rows(mixer, mixer.queries.outputs))
    build.scale(queries, mixer.queries.outputs, mixer.beside.scale)
    build.cross_queries.append(queries)
    plain = replace(mixer.beside, relative_bias=None)
    build.project(mixer.out, _read_pages(build, plain, _pages_of(build, mixer.beside), queries, True), target, adds)


def lower_cross_kv(build: Builder, mixer: CrossAttention, encoded: Floats) -> None:
    """For rows of the encoder's output."""
    kv = build.project(mixer.kv, encoded, build.rows("cross kv", mixer.kv.outputs), is_adaptable=False)
    _place(build, mixer.beside, kv, 0, 0, mixer.kv.outputs // 2)


def lower_latent_attention(build: Builder, mixer: LatentAttention, source: Floats, target: Floats, adds: bool) -> None:
    """It is plain attention with one KV head, whose key and value are both the rotated entries and the latent."""
    heads, plain, rank, value_size = mixer.keys.count, mixer.keys.inputs, mixer.keys.outputs, mixer.values.outputs
    rotated, asked = 2 * len(mixer.rope.frequencies), source
    size, key = rotated + rank, heads * (rotated + rank)
    if mixer.query_latent:
        into, norm = mixer.query_latent
        asked = build.project(into, source, build.rows("query latent", into.outputs))
        build.normalize(norm, Runs(asked))
    queries = build.project(mixer.queries, asked, build.rows("queries", mixer.queries.outputs))
    latent = build.project(mixer.latent, source, build.rows("latent", size))

    qkv = build.rows("qkv", key + size)
    build.combine(COPY, Runs(queries, plain, plain + rotated), Runs(qkv, 0, size), rotated, count=heads)
    _project_heads(build, mixer.keys, Runs(queries, 0, plain + rotated), Runs(qkv, rotated, size))
    build.combine(COPY, Runs(latent, rank), Runs(qkv, key), rotated)
    build.normalize(mixer.latent_norm, Runs(latent), Runs(qkv, key + rotated))
    as_plain = Attention(mixer.queries, mixer.out, heads, 1, size, mixer.scale, rope=mixer.rope)
    attended, values = _attend(build, as_plain, qkv, key, key), build.rows("values", heads * value_size)
    _project_heads(build, mixer.values, Runs(attended, rotated, size), Runs(values, 0, value_size))
    build.project(mixer.out, values, target, adds)


def _project_heads(build: Builder, stack: Linear, inputs: Runs, outputs: Runs) -> None:
    product = build.product(stack, build.limits.threads * BLOCK_ROWS)
    record = products.ProjectHeads(inputs, product, stack.count, stack.outputs, build.spare, outputs)
    build.emit(products.project_heads, record)


def _attend(build: Builder, mixer: Attention, qkv: Floats, key_column: int, value_column: int) -> Floats:
    _place(build, mixer, qkv, mixer.heads, key_column, value_column)
    if not mixer.kv_source:
        build.mark_cache_write()
    return _read_pages(build, mixer, _pages_of(build, mixer), qkv)


def _place(build: Builder, mixer: Attention, qkv: Floats, query_heads: int, key_column: int, value_column: int) -> None:
    pages, rotation = _pages_of(build, mixer), build.shared(mixer.rope, lambda: _find_angles(build, mixer.rope))
    place = attention.Place(
        cache=UNLINKED,
        is_windowed=pages.is_windowed,
        layer=pages.layer,
        qkv=qkv,
        query_heads=query_heads,
        kv_heads=0 if mixer.kv_source else mixer.kv_heads,
        key_column=key_column,
        value_column=value_column,
        rotation=rotation,
        pairs=len(mixer.rope.frequencies),
        query_scale=mixer.scale,
    )
    build.emit(attention.place, place, lambda: pages.memory.pages[pages.shape])


def _read_pages(build: Builder, mixer: Attention, pages: _LayerPages, qkv: Floats, is_cross: bool = False) -> Floats:
    group, size = mixer.heads // mixer.kv_heads, mixer.head_size
    build.group = max(build.group, group)
    scratch = build.shared(("scratch", group, size), lambda: allocate_scratch(build.limits.threads, group, size))
    sinks = build.floats(mixer.sinks, mixer.heads) if mixer.sinks else _NOTHING
    softmax = SoftmaxOptions(float(mixer.cap or 0), sinks, _NOTHING if mixer.slopes is None else mixer.slopes)
    if bias := mixer.relative_bias:
        softmax = softmax._replace(biases=build.shared(bias, lambda: _by_offset(build, bias, mixer)))
    window = min(mixer.window or NO_WINDOW, NO_WINDOW)
    spec = AttentionSpec(pages.layer, mixer.heads, window, 0 if mixer.is_causal else window - 1)
    partials = build.shared(("partials", size), lambda: allocate_partials(size, build.limits.keeps_pages))
    attended = build.rows("attended", mixer.heads * size)
    record = attention.Attend(
        UNLINKED, pages.is_windowed, int(is_cross), spec, softmax, qkv, scratch, partials, attended
    )
    build.emit(attention.attend, record, lambda: pages.memory.products[pages.shape])
    return attended


def _by_offset(build: Builder, bias: RelativeBias, mixer: Attention) -> Floats:
    """Half of a direction's buckets hold one offset each. In an encoder, later keys have buckets of their own."""
    offsets, buckets = np.arange(-bias.reach, bias.reach + 1), bias.buckets // (1 if mixer.is_causal else 2)
    distances, exact = np.abs(offsets), buckets // 2
    # In float32, as in training: some distances lie on the edge of a bucket.
    growth = np.log(np.maximum(distances, exact).astype(np.float32) / exact) / math.log(bias.reach / exact)
    own = np.where(
        distances < exact, distances, np.minimum(exact + (growth * (buckets - exact)).astype(int), buckets - 1)
    )
    table = build.floats(bias.table, bias.buckets, mixer.heads)
    return np.ascontiguousarray(table[own + buckets * (offsets > 0) * (not mixer.is_causal)].T)


def _pages_of(build: Builder, mixer: Attention) -> _LayerPages:
    pages: _LayerPages = build.shared(mixer.kv_source or mixer, lambda: _add_pages(build, mixer))
    return pages


def _add_pages(build: Builder, mixer: Attention) -> _LayerPages:
    window = mixer.window if mixer.window and mixer.window <= build.limits.widest_window else 0
    memory, shape = build.window_pages if window else build.pages, (mixer.kv_heads, mixer.head_size)
    build.window = max(build.window, window)
    return _LayerPages(memory, int(window > 0), shape, memory.add_layer(shape))


def _find_angles(build: Builder, rope: Rope) -> Floats:
    frequencies, rotation = np.array(rope.frequencies, np.float32), build.rows(rope, 2 * len(rope.frequencies) + 1)
    axes = np.array(rope.axes or [0] * len(frequencies), np.int64)
    record = attention.FindAngles(frequencies, axes, rope.scale, rope.boost, rope.boost_period, rotation)
    build.emit(attention.find_angles, record)
    return rotation
