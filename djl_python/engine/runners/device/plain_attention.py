"""Attention over pages in plain torch, span by span. It is the kernels' reference, and their fallback."""

import numpy as np
import torch

from djl_python.engine.kernels.memory import Integers
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.device.plan import SPAN_FIELDS, Layout
from djl_python.engine.runners.transformers.attention_interface import AttentionCall

SPAN_ROWS = 256


def attend(
    on_host: Layout[Integers],
    layout: Layout[torch.Tensor],
    keys: torch.Tensor,
    values: torch.Tensor,
    call: AttentionCall,
) -> torch.Tensor:
    """Write the call's keys and values to their slots, and return `[rows, query heads, value size]`."""
    keys[layout.slots], values[layout.slots] = call.keys[0].transpose(0, 1), call.values[0].transpose(0, 1)
    (_, heads, rows, _), (_, kv_heads, value_size) = call.queries.shape, values.shape
    queries = call.queries[0].unflatten(0, (kv_heads, -1))
    outputs: torch.Tensor = queries.new_empty(rows, heads, value_size)
    for first, count, table in np.concatenate([on_host.decodes, on_host.prefills]).reshape(-1, SPAN_FIELDS).tolist():
        start = int(on_host.positions[first])
        window = call.window or start + count
        seen = torch.arange(max(0, start - window + 1), start + count, device=keys.device)
        slots = layout.tables[table + seen // BLOCK_TOKENS] * BLOCK_TOKENS + seen % BLOCK_TOKENS
        scores = torch.einsum("hgqd,khd->hgqk", queries[:, :, first : first + count].float(), keys[slots].float())
        scores = (scores * (call.scale / call.cap)).tanh() * call.cap if call.cap else scores * call.scale
        age = layout.positions[first : first + count, None] - seen
        scores = scores.where((age >= 0) & (age < window), -torch.inf)
        if call.sinks is not None:
            scores = torch.cat([scores, call.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], -1)
        weights = scores.softmax(-1)[..., : len(seen)]
        outputs[first : first + count] = torch.einsum("hgqk,khd->qhgd", weights, values[slots].float()).flatten(1, 2)
    return outputs
