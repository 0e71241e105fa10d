"""Read a GGUF file's metadata and its list of tensors. The file is untrusted, so every count is checked before use."""

import math
import mmap
import struct
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from djl_python.engine.weights.formats.floats import FLOAT_TYPES
from djl_python.engine.weights.formats.grouped import GroupedRows
from djl_python.engine.weights.gguf.blocks import BLOCK_TYPES, FLOAT_IDS, WIDENED_TYPES, BlockType
from djl_python.engine.weights.tensors import Decoded, Stored, Tensor
from protocol.errors import LoadError, shorten

# Several times what any real file needs.
MOST_HEADER_BYTES = 2**26
_MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS, _MOST_STRINGS = 2**14, 2**15, 2**20, 2**21

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array that stays in its file until it is needed. A vocabulary takes ten times its bytes as Python objects."""

    path: Path
    offset: int
    count: int

    def read(self) -> list[str]:
        with _Cursor(self.path, self.offset) as cursor:
            return [cursor.string() for _ in range(self.count)]


class GgufFile:
    """One file, or the parts of a split one. Raises LoadError."""

    def __init__(self, parts: list[Path]) -> None:
        self.path = parts[0]
        self.metadata: dict[str, Any] = {}  # an array of numbers is numpy's
        self.tensors: dict[str, Stored] = {}
        self.widened: Counter[int] = Counter()  # weights, by the types that have no kernel of their own
        for number, path in enumerate(parts):
            with _Cursor(path, 0) as cursor:
                metadata = self._read_part(cursor)
                stated = metadata.get("split.no", 0), metadata.get("split.count", 0) or 1
                if repr(stated) != repr((number, len(parts))):
                    raise ValueError(
                        f"its keys split.no and split.count are {shorten(repr(stated))}, but by its name it is part "
                        f"{number + 1} of {len(parts)}. Parts are named as in model-00001-of-00003.gguf"
                    )
            self.metadata = self.metadata or metadata

    def _read_part(self, cursor: "_Cursor") -> dict[str, Any]:
        if (magic := cursor.take(4)) != b"GGUF":
            hint = ", but a pointer of Git LFS; run `git lfs pull`" if magic == b"vers" else ""
            raise ValueError(f"it is not a GGUF file{hint}")
        if (version := cursor.number("I")) not in (2, 3):
            raise ValueError(
                "it is big-endian" if version % 2**16 == 0 < version else f"it has version {version}, not 2 or 3"
            )
        tensors, keys = cursor.count("tensors", _MOST_TENSORS - len(self.tensors)), cursor.count("keys", _MOST_KEYS)
        metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(keys)}
        entries = [(cursor.string(), cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 4:
            raise ValueError("general.alignment is not a power of two")

        end = start = cursor.offset + -cursor.offset % alignment
        for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
            if name in self.tensors or start + offset < end or offset % alignment:
                raise ValueError(f"the tensor {shorten(name)!r} is listed twice, overlaps another or is not aligned")
            self.tensors[name], size = _locate(name, cursor.path, shape, kind, start + offset)
            if (end := start + offset + size) > cursor.size:
                raise ValueError(f"it is cut short: it has {cursor.size} bytes, and {shorten(name)!r} ends at {end}")
            self.widened[kind] += math.prod(shape) * (kind in WIDENED_TYPES)
        return metadata


def _locate(name: str, path: Path, shape: tuple[int, ...], kind: int, offset: int) -> tuple[Stored, int]:
    """A tensor, and its bytes."""
    if dtype := FLOAT_IDS.get(kind):
        return Tensor(name, path, shape, offset, dtype), math.prod(shape) * np.dtype(FLOAT_TYPES[dtype]).itemsize
    if not (block := BLOCK_TYPES.get(kind)):
        raise ValueError(f"the tensor {shorten(name)!r} has the type {kind}, which is not supported")
    if shape[-1] % block.weights:
        raise ValueError(f"the rows of {shorten(name)!r} are not whole blocks of {block.name}")
    rows = Tensor(name, path, (math.prod(shape[:-1]), shape[-1] // block.weights * block.size), offset, "U8")
    return Decoded(name, path, shape, block.scheme, partial(_decode, block, rows)), math.prod(rows.shape)


def _decode(block: BlockType, rows: Tensor, some: slice) -> GroupedRows:
    return block.decode(np.array(rows.stored()[some]))


class _Cursor:
    """As a context, it turns a ValueError into a LoadError that names the file."""

    def __init__(self, path: Path, offset: int) -> None:
        self.path, self.offset, self._strings = path, offset, 0
        try:
            with path.open("rb") as file:
                self.size = path.stat().st_size
                self._data = mmap.mmap(file.fileno(), min(self.size, MOST_HEADER_BYTES), access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is empty')}") from None

    def __enter__(self) -> "_Cursor":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._data.close()
        if isinstance(error, ValueError):
            raise LoadError(f"Cannot read {self.path}: {error}") from None

    def take(self, size: int) -> bytes:
        self._advance(size)
        return self._data[self.offset - size : self.offset]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int) -> int:
        if (count := int(self.number("Q"))) > most:
            raise ValueError(f"its header is damaged: it claims {count} {what}, and the limit is {most}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        """The file has the innermost size first."""
        rank = self.number("I")
        if not 0 < rank <= 4 or 0 in (sizes := [self.count("entries along an axis", 2**31) for _ in range(rank)]):
            raise ValueError("its header is damaged: a tensor is empty, or has more than 4 axes")
        return tuple(reversed(sizes))

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_number_code(kind))
        kind, count = self.number("I"), self.count("items in an array", _MOST_ITEMS)
        if kind != _STRING:
            dtype = np.dtype(f"<{_number_code(kind)}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        strings = Strings(self.path, self.offset, count)
        self._skip_strings(count)
        return strings

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise ValueError(f"its header has more than {_MOST_STRINGS} strings")
        end, data, length_at = self.offset, self._data, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self._advance(end - self.offset)

    def _advance(self, size: int) -> None:
        self.offset += size
        if self.offset > self.size:
            raise ValueError("it is cut short, or its header is damaged")
        if self.offset > MOST_HEADER_BYTES:
            raise ValueError(f"its header is damaged, or longer than the limit of {MOST_HEADER_BYTES >> 20} MiB")


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"its header is damaged: a value has the type {kind}")
    return _NUMBERS[kind]
