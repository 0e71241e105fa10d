"""Operations for attention layers."""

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
from djl_python.engine.models.description import Attention, LatentAttention, Rope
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
    pages: _LayerPages = build.shared(mixer.kv_source or mixer, lambda: _add_pages(build, mixer))
    rotation = build.shared(mixer.rope, lambda: _find_angles(build, mixer.rope))
    place = attention.Place(
        cache=UNLINKED,
        is_windowed=pages.is_windowed,
        layer=pages.layer,
        qkv=qkv,
        query_heads=mixer.heads,
        kv_heads=0 if mixer.kv_source else mixer.kv_heads,
        key_column=key_column,
        value_column=value_column,
        rotation=rotation,
        pairs=len(mixer.rope.frequencies),
        query_scale=mixer.scale,
    )
    build.emit(attention.place, place, lambda: pages.memory.pages[pages.shape])
    if not mixer.kv_source:
        build.mark_cache_write()

    group, size = mixer.heads // mixer.kv_heads, mixer.head_size
    build.group = max(build.group, group)
    scratch = build.shared(("scratch", group, size), lambda: allocate_scratch(build.limits.threads, group, size))
    sinks = build.floats(mixer.sinks, mixer.heads) if mixer.sinks else _NOTHING
    softmax = SoftmaxOptions(float(mixer.cap or 0), sinks, _NOTHING if mixer.slopes is None else mixer.slopes)
    window = min(mixer.window or NO_WINDOW, NO_WINDOW)
    spec = AttentionSpec(pages.layer, mixer.heads, window, 0 if mixer.is_causal else window - 1)
    partials = build.shared(("partials", size), lambda: allocate_partials(size, build.limits.keeps_pages))
    attended = build.rows("attended", mixer.heads * size)
    record = attention.Attend(UNLINKED, pages.is_windowed, spec, softmax, qkv, scratch, partials, attended)
    build.emit(attention.attend, record, lambda: pages.memory.products[pages.shape])
    return attended


def _add_pages(build: Builder, mixer: Attention) -> _LayerPages:
    window = mixer.window if mixer.window and mixer.window <= build.limits.widest_window else 0
    memory, shape = build.window_pages if window else build.pages, (mixer.kv_heads, mixer.head_size)
    build.window = max(build.window, window)
    return _LayerPages(memory, int(window > 0), shape, memory.add_layer(shape))


def _find_angles(build: Builder, rope: Rope) -> Floats:
    frequencies, rotation = np.array(rope.frequencies, np.float32), build.rows(rope, 2 * len(rope.frequencies) + 1)
    build.emit(
        attention.find_angles, attention.FindAngles(frequencies, rope.scale, rope.boost, rope.boost_period, rotation)
    )
    return rotation
