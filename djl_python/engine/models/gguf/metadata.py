"""The keys of a GGUF file that describe its architecture. The file is untrusted, so each is checked as it is read."""

import math
import re
from typing import Any, TypeVar, cast

import numpy as np

from djl_python.engine.weights.gguf.header import GgufFile
from djl_python.engine.weights.tensors import Stored, Weight
from protocol.errors import LoadError, shorten

Value = TypeVar("Value", bound=float | str)

_MOST_LAYERS, _LARGEST_SIZE, _WIDEST_HEADS = 256, 2**26, 2**16
# They repeat what the tensors' shapes or other keys say, or they are for drafts and images.
_HARMLESS = re.compile(
    r"""vocab_size | attention\.(key|value)_length.* | rope\.dimension_.* | expert_.* | feed_forward_length
    | rope\.scaling\.(finetuned|original_context_length) | full_attention_interval | attention\.recurrent_layers
    | attention\.layer_norm(_rms)?_epsilon | ssm\..* | vision\..* | mm\..*""",
    re.VERBOSE,
)


class Metadata:
    """Keys go without the architecture's name before them. Raises LoadError for one that is missing or absurd."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.architecture, self._file, prefix = architecture, file, f"{architecture}."
        self._values = {
            key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)
        }
        self._read: set[str] = set()
        blocks = self.size("block_count")
        self.layers = range(blocks - self.get("nextn_predict_layers", 0))  # the last ones only draft
        if not 0 < len(self.layers) <= blocks <= _MOST_LAYERS:
            raise self.refusal("block_count")
        drafts = tuple(f"blk.{index}." for index in range(len(self.layers), blocks))
        self.tensors: dict[str, Weight] = {
            name: tensor for name, tensor in file.tensors.items() if not name.startswith(drafts)
        }

    def get(self, key: str, default: Value) -> Value:
        """Of the default's type."""
        self._read.add(key)
        value = self._values.get(key, default)
        if isinstance(default, float) and type(value) in (int, float) and math.isfinite(value):
            value = float(f"{value:.7g}")  # as it was before it became a float32
        elif type(value) is not type(default) or isinstance(value, float):
            raise self.refusal(key)
        if isinstance(value, int) and not 0 <= value <= _LARGEST_SIZE:
            raise self.refusal(key)
        return cast(Value, value)

    def size(self, key: str, default: int = 0) -> int:
        """The largest, if each layer has its own."""
        is_list = isinstance(self._values.get(key), np.ndarray)
        if not (size := max(self.by_layer(key)) if is_list else self.get(key, default)):
            raise self.refusal(key)
        return size

    def by_layer(self, key: str, default: int = 0) -> list[int]:
        if not isinstance(values := self._values.get(key), np.ndarray):
            return [self.get(key, default)] * len(self.layers)
        self._read.add(key)
        if values.dtype.kind == "f" or len(values) < len(self.layers) or not 0 <= values.min() <= values.max() < 2**26:
            raise self.refusal(key)
        return list(map(int, values[: len(self.layers)]))

    def sections(self) -> dict[str, list[int]]:
        """Those of M-RoPE, if it has them, as an option of RoPE."""
        if (values := self._values.get(key := "rope.dimension_sections")) is None:
            return {}
        if not (isinstance(values, np.ndarray) and len(values) >= 3 and values.dtype.kind in "iu"):
            raise self.refusal(key)
        return {"mrope_section": values[:3].tolist()}

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), np.ndarray)

    def width(self, heads: int, size: int) -> int:
        """Of so many heads together. Orders of rows are made for it before any tensor's shape is compared with it."""
        if not 0 < heads * size <= _WIDEST_HEADS:
            raise self.error(f"it claims {heads} heads of size {size}")
        return heads * size

    def has(self, *names: str) -> bool:
        """Whether it has one of these tensors, in any layer."""
        names += tuple(f"blk.{index}.{name}" for index in self.layers for name in names)
        return any(name in self._file.tensors for name in names)

    def layers_with(self, name: str) -> list[bool]:
        return [f"blk.{index}.{name}" in self._file.tensors for index in self.layers]

    def tensor(self, name: str) -> Stored:
        """As the file has it. For a layer's, the first that there is."""
        for each in (name, *(f"blk.{index}.{name}" for index in self.layers)):
            if each in self._file.tensors:
                return self._file.tensors[each]
        raise self.error(f"it lacks the tensor {name}")

    def numbers(self, name: str) -> Any:
        """A short tensor, as a list."""
        if len((tensor := self.tensor(name)).shape) > 1 or tensor.shape[0] > _WIDEST_HEADS:
            raise self.error(f"the tensor {name} is too large")
        return tensor.floats().tolist()

    @property
    def unread(self) -> list[str]:
        return sorted(key for key in self._values.keys() - self._read if not _HARMLESS.fullmatch(key))

    def refusal(self, key: str) -> LoadError:
        value = f"{shorten(repr(self._values[key]))}, which is not supported" if key in self._values else "missing"
        return self.error(f"its key {self.architecture}.{key} is {value}")

    def error(self, problem: str) -> LoadError:
        return LoadError(f"Cannot serve {self._file.path}: {problem}")
