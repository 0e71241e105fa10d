"""An adapter's folder as PEFT saves it, checked against the model that it is to change."""

import hashlib
import math
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, FiniteFloat

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.checkpoint import list_tensors, read_json
from djl_python.engine.weights.formats.floats import FLOAT_TYPES
from djl_python.engine.weights.lora import Factors, LinearShape, Lora
from djl_python.engine.weights.tensors import NotFinite
from protocol.errors import InvalidRequest, LoadError, shorten
from protocol.json.schema import Schema

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")

# Settings under which an adapter does more than add a low-rank product.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "trainable_token_indices"),
    *("target_parameters", "layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
_STARTS_THAT_CHANGE_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga", "astra"


class _Config(Schema):
    model_config = ConfigDict(extra="allow")

    peft_type: str = "LORA"
    base_model_name_or_path: str = ""
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = Field(default_factory=dict)
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    target_modules: list[str] | str = ""
    layers_to_transform: Any = None
    exclude_modules: Any = None


class _Matrix(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Floats]


class PeftAdapter:
    """Raises LoadError if it cannot be served. Only `load` reads the weights of a safetensors file."""

    def __init__(self, folder: Path, adaptable: dict[str, LinearShape], max_rank: int) -> None:
        self._config = _read_config(folder)
        self.base_model = self._config.base_model_name_or_path
        self._modules: dict[str, dict[str, _Matrix]] = {}
        for key, matrix in _list_matrices(folder).items():
            if not (match := _KEY.fullmatch(key)):
                raise LoadError(
                    f"it holds {shorten(key, 200)!r}, but only LoRA on the decoder's linear layers is supported"
                )
            self._modules.setdefault(match[1], {})[match[2]] = matrix
        if not self._modules:
            raise LoadError("it holds no weights")
        for module in self._modules:
            self._check_module(module, adaptable.get(module), max_rank)
        if missing := self._targets_among(adaptable) - self._modules.keys():
            raise self._misfit(f"it has no weights for its target {min(missing)}")

    def load(self) -> Lora:
        factors, digest = {}, hashlib.sha256()
        for module, pair in sorted(self._modules.items()):
            factors[module] = Factors.pack(pair["A"].read(), pair["B"].read() * self._scale(module, pair["A"].shape[0]))
            if not all(np.isfinite(each).all() for each in factors[module]):
                raise NotFinite(module)
            for part in (module.encode(), *(each.tobytes() for each in factors[module])):
                digest.update(part)
        return Lora(factors, digest.digest())

    def _check_module(self, module: str, shape: LinearShape | None, max_rank: int) -> None:
        if not shape:
            raise self._misfit(f"{shorten(module, 200)!r} is none of the decoder's linear layers")
        down, up = (self._modules[module][half].shape if half in self._modules[module] else () for half in "AB")
        rank = down[0] if down else 0
        if not rank or (down, up) != ((rank, shape.inputs), (shape.outputs, rank)):
            found = f"lora_A is {list(down)} and lora_B is {list(up)}"
            raise self._misfit(f"{module} has {shape.inputs} inputs and {shape.outputs} outputs, but {found}")
        if rank > max_rank:
            raise LoadError(f"its rank is {rank}; the limit is {max_rank} (option.max_lora_rank)")

    def _targets_among(self, modules: dict[str, LinearShape]) -> set[str]:
        """Where that is plain from the config. It tells a model from one that has more layers of the same size."""
        config = self._config
        if isinstance(config.target_modules, str) or config.layers_to_transform is not None or config.exclude_modules:
            return set()
        endings = tuple(f".{target}" for target in config.target_modules)
        return {module for module in modules if f".{module}".endswith(endings)}

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._config.alpha_pattern.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(alphas, self._config.lora_alpha) / (math.sqrt(rank) if self._config.use_rslora else rank)

    def _misfit(self, problem: str) -> LoadError:
        origin = f" It was made for {shorten(self.base_model, 200)!r}." if self.base_model else ""
        return LoadError(f"it does not fit this base model: {problem}.{origin}")


def _read_config(folder: Path) -> _Config:
    if not (path := folder / "adapter_config.json").is_file():
        raise LoadError(f"there is no file {path}", 404)
    try:
        config = _Config.parse(stored := read_json(dict, path))
    except InvalidRequest as error:
        raise LoadError(f"{path}: {error}") from None
    if config.peft_type.upper() != "LORA":
        raise LoadError(f"its peft_type is {shorten(config.peft_type)!r}, but only LORA is supported")
    if variant := next(filter(stored.get, _VARIANTS), None):
        raise LoadError(f"it sets {variant}, which is not supported")
    if str(config.init_lora_weights).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
        raise LoadError("its init_lora_weights changes the base model; have PEFT convert it to plain LoRA")
    return config


def _list_matrices(folder: Path) -> dict[str, _Matrix]:
    if (path := folder / "adapter_model.safetensors").is_file():
        tensors = list_tensors(path)
        if odd := {tensor.dtype for tensor in tensors.values()} - FLOAT_TYPES.keys():
            raise LoadError(f"{path} holds weights of type {min(odd)}")
        return {key: _Matrix(tensor.shape, tensor.floats) for key, tensor in tensors.items()}
    if not (path := folder / "adapter_model.bin").is_file():
        raise LoadError(f"{folder} has neither adapter_model.safetensors nor adapter_model.bin", 404)
    import torch  # it takes seconds to load, and only this older format needs it

    try:
        stored = torch.load(path, "cpu", weights_only=True)
        return {key: _Matrix(tuple(each.shape), each.detach().float().numpy) for key, each in stored.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError):
        raise LoadError(f"Cannot read {path}: it is damaged, or holds more than tensors") from None
