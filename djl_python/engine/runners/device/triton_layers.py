"""What transformers spells in many small operations, as one kernel each. A lone stream's step is mostly launches."""

import torch
import triton
import triton.language as tl

_COLUMNS_AT_ONCE = 1024


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Over the last dimension of `[1, rows, size]` or `[1, rows, heads, size]`."""
    heads = inputs[0] if inputs.ndim == 4 else inputs[0, :, None]
    outputs, size = inputs.new_empty(inputs.shape), len(weight)
    _rms_norm[heads.shape[:2]](heads, *heads.stride()[:2], weight, epsilon, outputs, size, triton.next_power_of_2(size))
    return outputs


def rotate(
    queries: torch.Tensor, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """RoPE, in place. The first two are `[1, heads, rows, size]`, and the others `[1, rows, size]`."""
    (_, heads, rows, size), kv_heads = queries.shape, keys.shape[1]
    _rotate[(rows, heads + kv_heads)](
        *(queries, *queries.stride()[1:3], keys, *keys.stride()[1:3], cos.contiguous(), sin.contiguous()),
        *(heads, size // 2, triton.next_power_of_2(size // 2)),
    )
    return queries, keys


def gated_silu(gates: torch.Tensor, ups: torch.Tensor) -> torch.Tensor:
    """Both are `[..., rows, size]`, with nothing before the rows but ones."""
    outputs, (rows, size) = gates.new_empty(gates.shape), gates.shape[-2:]
    grid = rows, triton.cdiv(size, _COLUMNS_AT_ONCE)
    _gated_silu[grid](gates, gates.stride(-2), ups, ups.stride(-2), outputs, size, _COLUMNS_AT_ONCE)
    return outputs


@triton.jit
def _rms_norm(
    inputs: tl.tensor,
    row_stride: int,
    head_stride: int,
    weight: tl.tensor,
    epsilon: float,
    outputs: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, tile)
    given = tl.load(inputs + row * row_stride + head * head_stride + column, column < size, 0.0).to(tl.float32)
    normed = given * tl.rsqrt(tl.sum(given * given, 0) / size + epsilon)
    scaled = normed * tl.load(weight + column, column < size).to(tl.float32)
    tl.store(outputs + (row * tl.num_programs(1) + head) * size + column, scaled, column < size)


@triton.jit
def _rotate(
    queries: tl.tensor,
    query_head_stride: int,
    query_row_stride: int,
    keys: tl.tensor,
    key_head_stride: int,
    key_row_stride: int,
    cosines: tl.tensor,
    sines: tl.tensor,
    heads: tl.constexpr,
    half: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0), tl.program_id(1), tl.arange(0, tile)
    if head < heads:
        start = queries + head * query_head_stride + row * query_row_stride
    else:
        start = keys + (head - heads) * key_head_stride + row * key_row_stride
    is_held = column < half
    cos = tl.load(cosines + 2 * half * row + column, is_held).to(tl.float32)
    sin = tl.load(sines + 2 * half * row + column, is_held).to(tl.float32)
    low, high = tl.load(start + column, is_held).to(tl.float32), tl.load(start + half + column, is_held).to(tl.float32)
    tl.debug_barrier()  # threads of a small tile may share a column, and none must read what another has written
    tl.store(start + column, low * cos - high * sin, is_held)
    tl.store(start + half + column, high * cos + low * sin, is_held)


@triton.jit
def _gated_silu(
    gates: tl.tensor,
    gate_stride: int,
    ups: tl.tensor,
    up_stride: int,
    outputs: tl.tensor,
    size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    gate = tl.load(gates + row * gate_stride + column, column < size).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, column < size).to(tl.float32)
    tl.store(outputs + row * size + column, gate * tl.sigmoid(gate) * up, column < size)
