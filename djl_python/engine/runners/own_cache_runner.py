"""Any causal language model of transformers, one sequence at a time, each with the model's native cache."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.sequence import Chunk, Sequence
from protocol.errors import LoadError

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length"
_CONTEXT_WHERE_UNLIMITED = 8192
_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params", "state"  # by release of transformers and model
_ATTENTION_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


class OwnCacheRunner:
    name = "transformers, own cache"
    shares_blocks = False

    def __init__(self, checkpoint: Checkpoint, threads: int, trust_remote_code: bool) -> None:
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        try:
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint.folder, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot load {checkpoint.folder}: {str(error).splitlines()[0]}") from None

        config = self.model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        limits = [limit for key in _CONTEXT_KEYS if (limit := getattr(config, key, None) or 0) > 0]
        self.context_length: int = limits[0] if limits else _CONTEXT_WHERE_UNLIMITED
        self.kv_bytes_per_token = _estimate_kv_bytes(config)

        self.progress = 0  # layers computed
        for stack in self.model.modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)

        accepted = inspect.signature(self.model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in accepted), None)
        self._trims_logits = "logits_to_keep" in accepted
        self._takes_positions = "position_ids" in accepted

        # Recurrent layers take one token at a time once they have a state, and these RoPE scalings give keys
        # that depend on where a chunk ends.
        rope = str(getattr(config, "rope_parameters", ""))
        self.splits_prompts = self._caches_only_attention() and "dynamic" not in rope and "longrope" not in rope

    def reserve(self, blocks: int) -> None:
        """Blocks only count tokens here. That is enough to bound the native caches."""

    def give_back(self, block: int) -> None:
        """A native cache goes with its sequence."""

    @torch.inference_mode()
    def fork(self, leader: Sequence, follower: Sequence) -> None:
        follower.native_cache = copy.deepcopy(leader.native_cache)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        row = 0
        for chunk in chunks:
            count = len(chunk.logit_positions)
            computed = self._run(chunk, count)
            logits[row : row + count, : self.vocab_size] = computed[len(computed) - count :, : self.vocab_size].numpy()
            row += count

    def _count_layer(self, *_: object) -> None:
        self.progress += 1

    @torch.inference_mode()
    def _caches_only_attention(self) -> bool:
        cache = _cache_of(self.model(input_ids=torch.tensor([[0]]), use_cache=True))
        return type(cache) is DynamicCache and all(type(layer) in _ATTENTION_LAYERS for layer in cache.layers)

    def _run(self, chunk: Chunk, logit_count: int) -> Any:
        sequence = chunk.sequence
        start = 0 if sequence.native_cache is None else chunk.start  # a model with no cache starts over
        arguments: dict[str, Any] = {"input_ids": torch.tensor([sequence.tokens[start : chunk.end]])}
        if self._cache_argument:
            arguments |= {self._cache_argument: sequence.native_cache, "use_cache": True}
        if self._takes_positions:
            arguments["position_ids"] = torch.arange(start, chunk.end)[None]
        if self._trims_logits:
            arguments["logits_to_keep"] = max(1, logit_count)
        output = self.model(**arguments)
        sequence.native_cache = _cache_of(output)
        return output.logits[0]


def _cache_of(output: Any) -> Any:
    return next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)


def _estimate_kv_bytes(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * 4 * config.num_hidden_layers * kv_heads * head_size)
