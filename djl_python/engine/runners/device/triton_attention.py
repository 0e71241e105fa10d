"""Attention over pages, in Triton. A layer's keys, and its values, are `[slots, KV heads, head size]`.

One program takes one span and one KV head. Its tile has a row for each token and each query head of the group, so a
key is read once for all of them. A few decodes would leave most of a GPU idle, so programs share their contexts.
"""

import torch
import triton
import triton.language as tl

from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.device.plan import SPAN_FIELDS, Layout
from djl_python.engine.runners.transformers.attention_interface import AttentionCall

FULL_GPU_PROGRAMS = 512

_MOST_SPLITS = 16
_TILE_BYTES = 2**14  # of keys. Several tiles are in flight, and some GPUs have under 100 KiB of shared memory.
_NO_WINDOW = 2**30


def span_rows_for(call: AttentionCall, is_before_ampere: bool = False) -> int:
    """The most tokens in a span."""
    tile_rows = 128 if call.queries.shape[3] * call.queries.element_size() <= 256 else 64
    if is_before_ampere:  # a T4 has 64 KiB of shared memory, in which queries may be widened to float32
        tile_rows = min(tile_rows // 2, _TILE_BYTES // (4 * _tile(call.queries.shape[3])))
    return max(1, tile_rows * call.keys.shape[1] // call.queries.shape[1])


def attend(
    layout: Layout[torch.Tensor], keys: torch.Tensor, values: torch.Tensor, call: AttentionCall, span_rows: int
) -> torch.Tensor:
    """Write the call's keys and values to their slots, and return `[rows, query heads, value size]`."""
    queries, new_keys, new_values = (each[0] for each in (call.queries, call.keys, call.values))
    (heads, rows, key_size), (_, kv_heads, value_size) = queries.shape, values.shape
    key_tile, value_tile, group = _tile(key_size), _tile(value_size), heads // kv_heads
    sizes = key_size, value_size, key_tile, value_tile
    _write[(rows, kv_heads)](
        layout.slots, new_keys, *new_keys.stride(), new_values, *new_values.stride(), keys, values, *sizes
    )

    outputs = queries.new_empty(rows, heads, value_size)
    step = min(64, max(16, _TILE_BYTES // (max(key_tile, value_tile) * keys.element_size())))
    for spans, tokens in ((layout.decodes, 1), (layout.prefills, span_rows)):
        if not (count := len(spans) // SPAN_FIELDS):
            continue
        splits = min(_MOST_SPLITS, -(-FULL_GPU_PROGRAMS // (count * kv_heads))) if tokens == 1 else 1
        parts = logs = None
        if splits > 1:
            parts = outputs.new_empty(count, heads, splits, value_size, dtype=torch.float32)
            logs = outputs.new_empty(count, heads, splits, dtype=torch.float32)
        _attend[(count, kv_heads, splits)](
            *(spans, layout.positions, layout.tables, queries, *queries.stride(), keys, values),
            *(call.scale, call.window or _NO_WINDOW, call.cap or None, call.sinks, outputs, parts, logs),
            *(group, _tile(tokens * group), step, BLOCK_TOKENS, *sizes),
            num_warps=8 if tokens * group > 64 else 4,
            num_stages=2,
        )
        if splits > 1:
            _combine[(count, heads)](spans, parts, logs, splits, outputs, _MOST_SPLITS, value_size, value_tile)
    return outputs


def _tile(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


# A stride that follows the number of rows must not make Triton compile again in the middle of serving.
@triton.jit(do_not_specialize=["key_head_stride", "value_head_stride"])
def _write(
    slots: tl.tensor,
    new_keys: tl.tensor,
    key_head_stride: int,
    key_row_stride: int,
    key_stride: int,
    new_values: tl.tensor,
    value_head_stride: int,
    value_row_stride: int,
    value_stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    place = tl.load(slots + row) * tl.num_programs(1) + head
    k, v = tl.arange(0, key_tile), tl.arange(0, value_tile)
    key = tl.load(new_keys + head * key_head_stride + row * key_row_stride + k * key_stride, k < key_size)
    value = tl.load(new_values + head * value_head_stride + row * value_row_stride + v * value_stride, v < value_size)
    tl.store(keys + place * key_size + k, key, k < key_size)
    tl.store(values + place * value_size + v, value, v < value_size)


@triton.jit
def _attend(
    spans: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    queries: tl.tensor,
    head_stride: int,
    row_stride: int,
    stride: int,
    keys: tl.tensor,
    values: tl.tensor,
    scale: float,
    window: int,
    cap: float | None,
    sinks: tl.tensor | None,
    outputs: tl.tensor,
    parts: tl.tensor | None,
    logs: tl.tensor,
    group: tl.constexpr,
    tile_rows: tl.constexpr,
    step: tl.constexpr,
    block_tokens: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
) -> None:
    """With `parts`, each split leaves its own result there, and the log of its weight in `logs`."""
    span, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    first, count = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1).to(tl.int32)
    table, start = tables + tl.load(spans + 3 * span + 2), tl.load(positions + first).to(tl.int32)
    token, head = tl.arange(0, tile_rows) // group, kv_head * group + tl.arange(0, tile_rows) % group
    k, v, is_live = tl.arange(0, key_tile), tl.arange(0, value_tile), token < count
    query_starts = queries + head * head_stride + (first + token) * row_stride
    query = tl.load(query_starts[:, None] + k[None, :] * stride, is_live[:, None] & (k < key_size)[None, :], 0.0)

    oldest = tl.maximum(0, start - window + 1)
    share = tl.cdiv(start + count - oldest, step * splits) * step
    begin = oldest + split * share
    end = tl.minimum(begin + share, start + count)

    # A running softmax. The peak starts finite, so that a tile in which a row sees nothing adds zeros and not NaN.
    peak, total = tl.full([tile_rows], -1e30, tl.float32), tl.zeros([tile_rows], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), peak)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.zeros([tile_rows, value_tile], tl.float32)
    for offset in range(begin, end, step):
        seen = offset + tl.arange(0, step)
        is_known = seen < end
        slots = tl.load(table + seen // block_tokens, is_known, 0) * block_tokens + seen % block_tokens
        places = slots * kv_heads + kv_head
        key = tl.load(keys + places[None, :] * key_size + k[:, None], is_known[None, :] & (k < key_size)[:, None], 0.0)
        scores = tl.dot(query, key, input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        age = (start + token)[:, None] - seen[None, :]
        scores = tl.where(is_known[None, :] & (age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value_mask = is_known[:, None] & (v < value_size)[None, :]
        value = tl.load(values + places[:, None] * value_size + v[None, :], value_mask, 0.0)
        sums = tl.dot(weights.to(value.dtype), value, sums * shrink[:, None], input_precision="ieee")
        peak, total = higher, total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split may be empty
    result, is_stored = sums / total[:, None], is_live[:, None] & (v < value_size)[None, :]
    if parts is not None:
        part = (span * kv_heads * group + head) * splits + split
        tl.store(parts + part[:, None] * value_size + v[None, :], result, is_stored)
        tl.store(logs + part, peak + tl.log(total), is_live)
    else:
        output = (first + token) * kv_heads * group + head
        tl.store(outputs + output[:, None] * value_size + v[None, :], result, is_stored)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    spans: tl.tensor,
    parts: tl.tensor,
    logs: tl.tensor,
    splits: int,
    outputs: tl.tensor,
    most_splits: tl.constexpr,
    value_size: tl.constexpr,
    value_tile: tl.constexpr,
) -> None:
    span, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    split, v = tl.arange(0, most_splits), tl.arange(0, value_tile)
    part = (span * heads + head) * splits + split
    log = tl.load(logs + part, split < splits, float("-inf"))
    weights = tl.exp(log - tl.max(log, 0))
    is_held = (split < splits)[:, None] & (v < value_size)[None, :]
    results = tl.load(parts + part[:, None] * value_size + v[None, :], is_held, 0.0)
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(outputs + (tl.load(spans + 3 * span) * heads + head) * value_size + v, result, v < value_size)
