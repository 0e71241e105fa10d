"""The content of a call or a reply."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class PairList:
    """Ordered keys and values. A key may repeat, or be None."""

    def __init__(
        self,
        keys: list[str | None] | None = None,
        values: list[Any] | None = None,
        pair_list: Iterable[tuple[str | None, Any]] | None = None,
        pair_map: Mapping[str, Any] | None = None,
    ) -> None:
        self.keys = list(keys or [])
        self.values = list(values or [])
        if len(self.keys) != len(self.values):
            raise ValueError(f"PairList got {len(self.keys)} keys and {len(self.values)} values")
        for key, value in (*(pair_list or ()), *(pair_map or {}).items()):
            self.add(key, value)

    def __iter__(self) -> Iterator[tuple[str | None, Any]]:
        return zip(self.keys, self.values, strict=True)

    def add(
        self,
        key: str | None = None,
        value: Any = None,
        index: int | None = None,
        pair: tuple[str | None, Any] | None = None,
    ) -> None:
        """Append, or insert at `index`. A value of None is skipped."""
        key, value = pair or (key, value)
        if value is not None:
            index = len(self.keys) if index is None else index
            self.keys.insert(index, key)
            self.values.insert(index, value)

    def add_all(self, other: "PairList") -> None:
        self.keys += other.keys
        self.values += other.values

    def get(self, key: str | None) -> Any:
        """The first value under `key`, or None."""
        return self.values[self.keys.index(key)] if key in self.keys else None

    def size(self) -> int:
        return len(self.keys)

    def is_empty(self) -> bool:
        return not self.keys

    def key_at(self, index: int) -> str | None:
        return self.keys[index]

    def value_at(self, index: int) -> Any:
        return self.values[index]

    def get_keys(self) -> list[str | None]:
        return self.keys

    def get_values(self) -> list[Any]:
        return self.values
