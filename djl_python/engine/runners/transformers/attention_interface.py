"""Our entry in transformers' tables of attention functions. A model that uses it calls whoever is `attending`."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers

from djl_python.engine.errors import Unsupported

NAME = "rollserve"

_HARMLESS_TENSORS = "position_ids", "cache_position", "token_type_ids", "logits_to_keep"


class AttentionCall(NamedTuple):
    """One layer's call. The first three are `[1, heads, tokens, head size]`."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int | None
    cap: float | None
    sinks: torch.Tensor | None  # one for each query head


Attend = Callable[[AttentionCall], torch.Tensor]  # returns `[1, tokens, query heads, the values' head size]`

_attend: ContextVar[Attend] = ContextVar("attend")


@contextlib.contextmanager
def attending(config: Any, attend: Attend) -> Iterator[None]:
    # The public setter would pass the name on to the model's other parts, such as its vision tower.
    usual, config._attn_implementation_internal = config._attn_implementation, NAME
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)
        config._attn_implementation_internal = usual


def _describe_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Any:
    """Not every model passes its window to the attention function, but each passes its mask. So this stands for it."""
    if use_vmap or (local_size and local_size == getattr(config, "attention_chunk_size", None)):
        raise Unsupported("its attention mask is neither causal nor a sliding window")
    mask: Any = torch.zeros(1, 1, 1, 1)
    mask.window = local_size
    return mask


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None and not hasattr(attention_mask, "window"):
        raise Unsupported("it adds to its attention mask, as ALiBi does")
    for name, argument in others.items():
        if isinstance(argument, torch.Tensor) and name not in _HARMLESS_TENSORS:
            raise Unsupported(f"its attention takes {name}")
    call = AttentionCall(
        query,
        key,
        value,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=others.get("sliding_window") if attention_mask is None else attention_mask.window,
        cap=softcap,
        sinks=sinks if s_aux is None else s_aux,
    )
    return _attend.get()(call), None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
