"""A Hugging Face model folder, read without torch."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from djl_python.engine.weights.tensors import ENTRY_TYPES, Tensor
from protocol.errors import LoadError, shorten
from protocol.system.file_digests import GGUF_LINK

GGUF_KEY = "_gguf_architecture"
# The oldest AWQ and GPTQ checkpoints keep their settings beside `config.json`.
_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}

Container = TypeVar("Container")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not ((folder / "config.json").is_file() or (self.onnx_file and (folder / "tokenizer.json").is_file())):
            raise LoadError(f"{folder} has no config.json; set option.model_id to a Hub id or a model folder")
        self.config = self.read_json("config.json")
        self.generation_config = self.read_json("generation_config.json")
        for name, method in _QUANTIZATION_FILES.items():
            is_stated = self.config.get("quantization_config") or not (folder / name).is_file()
            if not is_stated and self._has_packed_layers():  # else the file is left over
                self.config["quantization_config"] = {"quant_method": method} | self.read_json(name)
        # The folder of a GGUF file is one that we wrote. It links to the file's parts.
        links = sorted(folder.glob(GGUF_LINK)) if GGUF_KEY in self.config else []
        self.gguf_parts = [link.readlink() for link in links if link.is_symlink()]

    @property
    def source(self) -> Path:
        """What the user named."""
        return self.gguf_parts[0] if self.gguf_parts else self.folder

    @cached_property
    def onnx_file(self) -> Path | None:
        """Only if the folder has no other weights."""
        if any(self.folder.glob("*.safetensors")) or any(self.folder.glob("pytorch_model*.bin")):
            return None
        patterns = "model.onnx", "*.onnx", "onnx/model.onnx", "onnx/*.onnx"
        return next((path for pattern in patterns for path in sorted(self.folder.glob(pattern))), None)

    def eos_ids(self, vocab_size: int) -> list[int]:
        listed = self.generation_config.get("eos_token_id")
        if listed is None:
            listed = ((self.config.get("text_config") or {}) | self.config).get("eos_token_id")
        ids = listed if isinstance(listed, list) else [listed]
        return [token for token in ids if token is not None and 0 <= token < vocab_size]

    @property
    def decoder_prompt(self) -> list[int]:
        """What every answer of an encoder-decoder model follows. Empty for any other."""
        if not self.config.get("is_encoder_decoder"):
            return []
        stored = self.generation_config or self.config
        start = stored.get("decoder_start_token_id", self.config.get("decoder_start_token_id"))
        forced = stored.get("forced_bos_token_id")
        return [self.config.get("pad_token_id") or 0 if start is None else start, *([] if forced is None else [forced])]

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

    def _has_packed_layers(self) -> bool:
        return any(self.folder.glob("*.safetensors")) and any(name.endswith(".qweight") for name in self.tensors)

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
            (first, end), storage = entry["data_offsets"], ENTRY_TYPES.get(entry["dtype"])
            if start + end > size:
                raise ValueError("it is cut short")
            if storage and (first < 0 or end - first != math.prod(entry["shape"]) * np.dtype(storage).itemsize):
                raise ValueError(f"the bytes of {shorten(name, 200)} do not fit its shape and type")
        return {
            name: Tensor(name, path, tuple(entry["shape"]), start + entry["data_offsets"][0], entry["dtype"])
            for name, entry in header.items()
        }
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise LoadError(f"Cannot read {path}: its header is damaged") from None
