"""A decoder of transformers, and what its runners need to know of it."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from djl_python.engine.errors import DeviceLost
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.models.vision_language import DECODER_MODULES
from djl_python.engine.runner import Runner
from djl_python.engine.runners.step_layout import image_rows
from djl_python.engine.sequence import Chunk
from djl_python.engine.weights.lora import LinearShape, Lora
from djl_python.engine.weights.mapped import detach_from_files
from protocol.config.settings import Options

_CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length"
_CONTEXT_WHERE_UNLIMITED = 8192
_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params", "state"  # by release of transformers and model


class Extras(NamedTuple):
    """What a pass needs beside its tokens."""

    runs: Sequence[tuple[Lora | None, int]] = ()  # an adapter and a count of rows, in the order of the rows
    images: Sequence[tuple[Integers, Floats]] = ()  # rows, and their embeddings

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Extras":
        return cls([(chunk.sequence.lora, chunk.rows) for chunk in chunks], list(image_rows(chunks)))


NO_EXTRAS = Extras()


class Linears(Protocol):
    """A model's linear layers, once adapters can add to them."""

    shapes: dict[str, LinearShape]

    def adapt(self, runs: Iterable[tuple[Lora | None, int]]) -> None: ...


class TorchModel:
    def __init__(
        self, module: Any, options: Options, take_linears: Callable[[Any, Callable[[], None]], Linears]
    ) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.get_input_embeddings().weight.dtype
        self.config = config = self.module.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        limits = [limit for key in _CONTEXT_KEYS if (limit := getattr(config, key, None) or 0) > 0]
        self.context_length: int = limits[0] if limits else _CONTEXT_WHERE_UNLIMITED
        self.context_length = max(self.context_length, min(options.max_model_len or 0, _extended_by_yarn(config)))
        self.used_context = options.max_model_len or self.context_length
        self.accepted = inspect.signature(self.module.forward).parameters.keys()
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.accepted), None)

        self.caches_only_attention = False
        self._linears = take_linears(self.module, self._try_out)
        for name, part in list(self.module.named_modules()):
            if type(part) is NewGELUActivation:  # the same formula, in one operation and not eight
                self.module.set_submodule(name, torch.nn.GELU("tanh"))
        self.adaptable = self._linears.shapes
        detach_from_files(self.module)

        self.progress = 0  # layers computed
        for stack in self.module.get_decoder().modules():
            for layer in stack if isinstance(stack, torch.nn.ModuleList) else ():
                layer.register_forward_hook(self._count_layer)
        self._images = NO_EXTRAS.images  # of the pass in progress
        if module.config.model_type in DECODER_MODULES:
            for name in {"vision_model", "vision_tower"} & dict(self.module.model.named_children()).keys():
                self.module.model.set_submodule(name, torch.nn.Identity())  # it runs elsewhere
            self.module.get_input_embeddings().register_forward_hook(self._insert_images)

    @property
    def rope_switch(self) -> int:
        """The position from which LongRoPE gives a whole pass other frequencies, or 0 if no request gets there.

        Dynamic scaling would begin only past `context_length`.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        for rule in (rope, *(each for each in rope.values() if isinstance(each, dict))):  # or one for a type of layer
            switches = rule.get("rope_type") == "longrope" or "long_mscale" in rule
            if switches and self.used_context > (original := int(rule.get("original_max_position_embeddings", 1))):
                return original
        return 0

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.device)

    @torch.inference_mode()
    def run(self, extras: Extras = NO_EXTRAS, **arguments: Any) -> Any:
        self._linears.adapt(extras.runs)
        self._images = extras.images
        try:
            return self.module(**arguments)
        finally:
            self._linears.adapt(())
            self._images = ()

    @torch.inference_mode()
    def _try_out(self) -> None:
        cache = cache_of(self.module(input_ids=self.tensor([[1, 2, 3]]), use_cache=True))
        resumed = {self.cache_argument: cache} if self.cache_argument else {}
        self.module(input_ids=self.tensor([[4]]), use_cache=True, **resumed)
        self.caches_only_attention = type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers
        )

    def _count_layer(self, *_: object) -> None:
        self.progress += 1

    def _insert_images(self, _: object, __: object, embeddings: torch.Tensor) -> None:
        for rows, shown in self._images:
            embeddings.view(-1, embeddings.shape[-1])[rows] = torch.from_numpy(shown).to(embeddings)


def _extended_by_yarn(config: Any) -> int:
    """Qwen's recipe adds YaRN to a `config.json`, and leaves `max_position_embeddings` as it was."""
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or getattr(config, "max_position_embeddings", 0)
    return int(original * (rope.get("factor") or 1)) if rope.get("rope_type") == "yarn" else 0


def cache_of(output: Any) -> Any:
    return next((output[name] for name in _CACHE_ARGUMENTS if name in output), None)


class TorchRunner(Runner):
    shares_blocks = True
    splits_prompts = True

    def __init__(self, model: TorchModel) -> None:
        self.model = model
        self.vocab_size, self.context_length, self.adaptable = model.vocab_size, model.context_length, model.adaptable

    @property
    def progress(self) -> int:
        return self.model.progress

    def check_device(self) -> None:
        """After a fault such as a bad address, CUDA fails every call."""
        try:
            if self.model.device.type == "cuda":
                torch.cuda.synchronize(self.model.device)
        except RuntimeError as error:
            raise DeviceLost(f"The GPU has failed: {error}") from error
