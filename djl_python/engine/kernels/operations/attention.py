"""Operations of an attention layer, between its two products."""

import math
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.attention import AttentionSpec, SoftmaxOptions
from djl_python.engine.kernels.compiler import kernel
from djl_python.engine.kernels.decoder import DecoderStep
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.page_products import PageProducts, Scratch
from djl_python.engine.kernels.paged import attend_spans
from djl_python.engine.kernels.pages import Pages, write_kv
from djl_python.engine.kernels.split_attention import Partials, attend_split, is_worthwhile
from djl_python.engine.kernels.thread_pool import PoolThread, phase


class FindAngles(NamedTuple):
    frequencies: Floats
    axes: Integers  # for each, which of a row's rotary positions it turns by
    scale: float
    # Queries grow by `boost` times the logarithm of how many periods have begun.
    boost: float
    boost_period: int
    rotation: Floats  # for each row: cosines, sines, then the factor on queries


@kernel
def find_angles(op: FindAngles, thread: PoolThread, step: DecoderStep) -> None:
    half = len(op.frequencies)
    for row in phase(thread, step.rows):
        position, rotation = step.batch.positions[row], op.rotation[row]
        for index in range(half):
            # The angle is rounded to float32, as it was in training.
            own = step.rotary_positions[row, op.axes[index]] if len(step.rotary_positions) else position
            angle = np.float64(np.float32(own) * op.frequencies[index])
            rotation[index], rotation[half + index] = math.cos(angle) * op.scale, math.sin(angle) * op.scale
        rotation[2 * half] = 1 + op.boost * math.log(1 + position // op.boost_period)


class Place(NamedTuple):
    """Give queries and keys their positions, and write keys and values to their pages."""

    cache: Pages
    is_windowed: int  # which pool that is
    layer: int
    qkv: Floats  # queries come first
    query_heads: int
    kv_heads: int  # 0 in a layer that reads another's
    key_column: int
    value_column: int
    rotation: Floats
    pairs: int  # of a head's first entries, which rotate
    query_scale: float


@kernel
def _rotate(head: Floats, rotation: Floats, pairs: int, scale: np.float32) -> None:
    lows, highs, sines, rest = head[:pairs], head[pairs:], rotation[pairs:], head[2 * pairs :]
    for index in range(pairs):
        low, high = lows[index], highs[index]
        lows[index] = (low * rotation[index] - high * sines[index]) * scale
        highs[index] = (high * rotation[index] + low * sines[index]) * scale
    for index in range(len(rest)):
        rest[index] *= scale


@kernel
def place(op: Place, thread: PoolThread, step: DecoderStep) -> None:
    batch, size, heads = step.batch, op.cache.head_size, op.cache.keys.shape[2]
    tables, queries = step.window_tables if op.is_windowed else batch.tables, op.query_heads // heads * size
    # A key lies across many lines of memory, so even a lone token's are worth sharing out.
    parts = heads if step.rows < 2 * thread.pool_size else 1
    for task in phase(thread, parts * step.rows):
        part, row = divmod(task, step.rows)
        qkv, rotation, table = op.qkv[row], op.rotation[row], tables[batch.table_starts[row] :]
        scale = np.float32(op.query_scale) * rotation[2 * op.pairs]
        for head in range(part, heads, parts):
            for start in range(head * queries, (head + 1) * queries, size):
                _rotate(qkv[start : start + size], rotation, op.pairs, scale)
            if op.kv_heads:
                key, value = qkv[op.key_column + head * size :], qkv[op.value_column + head * size :]
                _rotate(key[:size], rotation, op.pairs, np.float32(1.0))
                write_kv(op.cache, op.layer, head, table, batch.positions[row], key, value)


class Attend(NamedTuple):
    cache: PageProducts
    is_windowed: int
    is_cross: int
    spec: AttentionSpec
    softmax: SoftmaxOptions
    queries: Floats
    scratch: Scratch
    partials: Partials
    attended: Floats


@kernel
def attend(op: Attend, thread: PoolThread, step: DecoderStep) -> None:
    batch = step.source if op.is_cross else step.batch
    tables = step.window_tables if op.is_windowed else batch.tables
    arguments = op.cache, op.spec, op.softmax, batch, tables, op.queries, op.attended, op.scratch
    if is_worthwhile(thread.pool_size, op.cache.heads, op.spec, batch, op.partials):
        attend_split(thread, op.partials, *arguments)
    else:
        attend_spans(thread, *arguments)
