"""Any causal language model of transformers, on its native cache. Prompts run one by one, and decodes together."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.runners.transformers import native_caches
from djl_python.engine.runners.transformers.model import Extras, TorchModel, TorchRunner, cache_of
from djl_python.engine.sequence import Chunk, TokenSequence

_MOST_PADDING = 2  # a joined cache holds at most this many times its tokens
_FREE_PADDING = 64  # tokens for each sequence that do not count


class OwnCacheRunner(TorchRunner):
    name = "transformers, own cache"
    shares_blocks = False

    def __init__(self, model: TorchModel, room: Callable[[], int | None] = lambda: None) -> None:
        super().__init__(model)
        self._room = room
        self.kv_bytes_per_token = _estimate_kv_values(model.config) * model.dtype.itemsize
        # Recurrent layers take one token at a time once they have a state.
        self.splits_prompts = model.caches_only_attention and not model.rope_switch
        self.batches_decodes = bool(model.cache_argument) and not model.rope_switch
        # Those that decoded together in the last step. All have the joined cache as their `native_cache`.
        self._groups: list[tuple[TokenSequence, ...]] = []

    def gpu_room(self, step_tokens: int) -> int | None:
        """Joined caches are padded, and each step copies them."""
        room = self._room()
        return None if room is None else room // (2 * _MOST_PADDING)

    def reserve(self, blocks: int) -> None:
        """Blocks only count tokens here. That is enough to bound the native caches."""
        self._groups = []

    @torch.inference_mode()
    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        follower.native_cache = copy.deepcopy(leader.native_cache)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        ends = dict(zip(chunks, itertools.accumulate(len(chunk.logit_positions) for chunk in chunks), strict=True))
        groups = self._group(chunks)
        self._regroup([tuple(chunk.sequence for chunk in group) for group in groups if len(group) > 1])
        for group in groups:
            count = len(group[0].logit_positions)
            for chunk, rows in zip(group, self._run(group, count), strict=True):
                logits[ends[chunk] - count : ends[chunk], : self.vocab_size] = rows[
                    len(rows) - count :, : self.vocab_size
                ]

    def _group(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """The chunks of each pass. One long sequence must not make every short one as long."""
        decodes = [each for each in chunks if each.sequence.is_decoding and self.batches_decodes]
        groups: list[list[Chunk]] = []
        tokens = 0
        for chunk in sorted(decodes, key=lambda chunk: -chunk.end):
            tokens += chunk.end + _FREE_PADDING
            if not groups or groups[-1][0].end * (len(groups[-1]) + 1) > _MOST_PADDING * tokens:
                groups.append([])
                tokens = chunk.end + _FREE_PADDING
            groups[-1].append(chunk)
        return groups + [[chunk] for chunk in chunks if not (chunk.sequence.is_decoding and self.batches_decodes)]

    def _regroup(self, groups: list[tuple[TokenSequence, ...]]) -> None:
        """Caches are copied only when a group's members change."""
        kept = [
            group for group in self._groups if group in groups and all(each.native_cache is not None for each in group)
        ]
        grouped = set(itertools.chain(*groups))
        for group in set(self._groups) - set(kept):
            for row, sequence in enumerate(group):
                if sequence.native_cache is not None:  # else it has ended, or was preempted
                    own = native_caches.select(sequence.native_cache, row, sequence.num_computed)
                    sequence.native_cache = own if sequence in grouped else native_caches.join([own], [0])
        for group in set(groups) - set(kept):
            joined = native_caches.join([each.native_cache for each in group], [each.num_computed for each in group])
            for sequence in group:
                sequence.native_cache = joined
        self._groups = groups

    def _run(self, group: list[Chunk], logit_count: int) -> Any:
        """Logits `[chunks, positions, vocabulary]`."""
        model, cache = self.model, group[0].sequence.native_cache
        if cache is None or group[0].start <= model.rope_switch < group[0].end:  # no keys, or none that still hold
            group, cache = [replace(group[0], start=0)], None
        arguments: dict[str, Any] = {"input_ids": model.tensor([chunk.tokens for chunk in group])}
        if model.cache_argument:
            arguments |= {model.cache_argument: cache, "use_cache": True}
        if "position_ids" in model.accepted:
            arguments["position_ids"] = model.tensor([range(chunk.start, chunk.end) for chunk in group])
        if "logits_to_keep" in model.accepted:
            arguments["logits_to_keep"] = max(1, logit_count)
        if len(group) > 1 and any(getattr(layer, "keys", None) is not None for layer in cache.layers):
            padding = model.tensor([[group[0].end - chunk.end] for chunk in group])
            arguments["attention_mask"] = (torch.arange(group[0].end, device=model.device) >= padding).long()
        output = model.run(Extras.of(group), **arguments)
        for chunk in group:
            chunk.sequence.native_cache = cache_of(output)
        return output.logits.float().cpu()


def _estimate_kv_values(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * config.num_hidden_layers * kv_heads * head_size)
