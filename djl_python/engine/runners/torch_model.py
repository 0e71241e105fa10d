"""A decoder of transformers, computing in float32, and what both of its runners need to know of it."""

import inspect
from typing import Any

import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from djl_python.engine.checkpoint import Checkpoint
from djl_python.engine.kernels.team import Team
from djl_python.engine.runners.kernel_linear import KernelLinears
from djl_python.engine.runners.step_layout import NO_ADAPTERS, picture_rows
from djl_python.engine.runners.vision_language import DECODER_MODULES
from djl_python.engine.sequence import Chunk
from protocol.errors import LoadError
from protocol.settings import Options

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length"
_CONTEXT_WHERE_UNLIMITED = 8192
_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params", "state"  # by release of transformers and model


class TorchModel:
    def __init__(self, checkpoint: Checkpoint, team: Team, options: Options) -> None:
        torch.set_num_threads(team.active)
        self.module = _load(checkpoint, options.trust_remote_code)
        self.config = config = self.module.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        limits = [limit for key in _CONTEXT_KEYS if (limit := getattr(config, key, None) or 0) > 0]
        self.context_length: int = limits[0] if limits else _CONTEXT_WHERE_UNLIMITED
        self.used_context = options.max_model_len or self.context_length
        self.accepted = inspect.signature(self.module.forward).parameters.keys()
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.accepted), None)

        self.caches_only_attention = False
        self._linears = KernelLinears(self.module, team, self._try_out)
        for name, part in list(self.module.named_modules()):
            if type(part) is NewGELUActivation:  # the same formula, in one operation and not eight
                self.module.set_submodule(name, torch.nn.GELU("tanh"))
        self.adaptable = self._linears.sites.shapes

        self.progress = 0  # layers computed
        for stack in self.module.get_decoder().modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)
        self._pictures: list[tuple[Any, Any]] = []  # of the pass in progress: rows, and their embeddings
        if checkpoint.config.get("model_type") in DECODER_MODULES:
            for name in {"vision_model", "vision_tower"} & dict(self.module.model.named_children()).keys():
                self.module.model.set_submodule(name, torch.nn.Identity())  # it runs elsewhere
            self.module.get_input_embeddings().register_forward_hook(self._show_pictures)

    @property
    def rope_switch(self) -> int:
        """The position from which LongRoPE gives a whole pass other frequencies, or 0 if no request gets there.

        Dynamic scaling would begin only past `context_length`.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        original: int = rope.get("original_max_position_embeddings", 1)
        return original if "longrope" in str(rope) and self.used_context > original else 0

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], **arguments: Any) -> Any:
        """One pass, whose tokens are those of `chunks` in order."""
        self._linears.adapters = self._linears.sites.lay_out((chunk.sequence.lora, chunk.rows) for chunk in chunks)
        self._pictures = list(picture_rows(chunks))
        try:
            return self.module(**arguments)
        finally:
            self._linears.adapters, self._pictures = NO_ADAPTERS, []

    @torch.inference_mode()
    def _try_out(self) -> None:
        cache = cache_of(self.module(input_ids=torch.tensor([[1, 2, 3]]), use_cache=True))
        resumed = {self.cache_argument: cache} if self.cache_argument else {}
        self.module(input_ids=torch.tensor([[4]]), use_cache=True, **resumed)
        self.caches_only_attention = type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers
        )

    def _count_layer(self, *_: object) -> None:
        self.progress += 1

    def _show_pictures(self, _: object, __: object, embeddings: torch.Tensor) -> None:
        for rows, shown in self._pictures:
            embeddings.view(-1, embeddings.shape[-1])[rows] = torch.from_numpy(shown)


def cache_of(output: Any) -> Any:
    return next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)


def _load(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.disable_progress_bar()
    kind = checkpoint.config.get("model_type")
    is_causal = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in checkpoint.config.get(
        "auto_map", {}
    )
    sees = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not is_causal
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    try:
        model = loader.from_pretrained(checkpoint.folder, dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load {checkpoint.folder}: {str(error).splitlines()[0]}") from None
    return model.requires_grad_(False)
