"""A Hugging Face model folder, read without torch."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Floats
from protocol.errors import LoadError, shorten

# numpy has no bfloat16, so 16-bit floats are handled as their bits.
STORAGE_TYPES = {"BF16": np.uint16, "F16": np.uint16, "F32": np.float32}
_INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000}  # without its sign, any NaN is greater

Container = TypeVar("Container")


class NotFinite(LoadError):
    def __init__(self, tensor: str) -> None:
        super().__init__(f"The weights are not finite: {shorten(tensor, 200)} holds NaN or infinite values")


@dataclass(frozen=True)
class Tensor:
    """An entry of a safetensors file. Its pages are mapped only while an array from it lives."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    name: str

    def stored(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, STORAGE_TYPES[self.dtype], "r", self.offset, self.shape))

    def rows(self, start: int, count: int) -> "Tensor":
        """A part along the first axis."""
        row_bytes = math.prod(self.shape[1:]) * np.dtype(STORAGE_TYPES[self.dtype]).itemsize
        return replace(self, offset=self.offset + start * row_bytes, shape=(count, *self.shape[1:]))

    def floats(self) -> Floats:
        return self.widen(self.checked(self.stored()))

    def checked(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Any part of `stored()`. Raises NotFinite."""
        bits = stored.view(f"u{stored.itemsize}")
        if (bits & (np.iinfo(bits.dtype).max >> 1)).max(initial=0) >= _INFINITY_BITS[self.dtype]:
            raise NotFinite(self.name)
        return stored

    def widen(self, stored: NDArray[Any]) -> Floats:
        """Any part of `stored()` as float32."""
        if self.dtype == "BF16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.view(np.float16 if self.dtype == "F16" else np.float32).astype(np.float32)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise LoadError(f"{folder} has no config.json; set option.model_id to a Hub id or a model folder")
        self.folder = folder
        self.config = self.read_json("config.json")
        self.generation_config = self.read_json("generation_config.json")

    def eos_ids(self, vocab_size: int) -> list[int]:
        listed = self.generation_config.get("eos_token_id")
        if listed is None:
            listed = ((self.config.get("text_config") or {}) | self.config).get("eos_token_id")
        ids = listed if isinstance(listed, list) else [listed]
        return [token for token in ids if token is not None and 0 <= token < vocab_size]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Empty if the weights are not in safetensors files."""
        usual = "model.safetensors" if (self.folder / "model.safetensors").is_file() else "model.safetensors.index.json"
        entry = self.config.get("transformers_weights") or usual
        if entry.endswith(".index.json"):
            files = set(self.read_json(entry).get("weight_map", {}).values())
        else:
            files = {entry} if entry.endswith(".safetensors") else set()
        return {name: tensor for file in sorted(files) for name, tensor in list_tensors(self.folder / file).items()}

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(dict, self.folder / name)


def read_json(kind: type[Container], path: Path) -> Container:
    """Empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.is_file() else kind()
    except ValueError as error:
        raise LoadError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, kind):
        raise LoadError(f"{path} is not a JSON {'object' if kind is dict else 'array'}")
    return value


def list_tensors(path: Path) -> dict[str, Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise ValueError("its header is cut short, or it is not a safetensors file")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            (first, end), storage = entry["data_offsets"], STORAGE_TYPES.get(entry["dtype"])
            if start + end > size:
                raise ValueError("it is cut short")
            if storage and (first < 0 or end - first != math.prod(entry["shape"]) * np.dtype(storage).itemsize):
                raise ValueError(f"the bytes of {shorten(name, 200)} do not fit its shape and type")
        return {
            name: Tensor(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]), name)
            for name, entry in header.items()
        }
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise LoadError(f"Cannot read {path}: its header is damaged") from None
