"""What a handler is called with."""

import contextlib
import csv
import io
import json
from typing import Any

from djl_python.pair_list import PairList
from protocol.wire.batch import BATCH_SIZE, split_item_key


class CaselessDict(dict[str, Any]):
    """Header names arrive in lower case, but handlers ask for them as clients spell them."""

    def __missing__(self, key: str) -> Any:
        if not isinstance(key, str) or key == key.lower():
            raise KeyError(key)
        return self[key.lower()]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(str(key).lower())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Input:
    def __init__(self) -> None:
        self.properties: dict[str, Any] = CaselessDict()
        self.content = PairList()
        self.function_name: str | None = None

    def __str__(self) -> str:
        lines = [f"properties: {self.properties}"]
        for key, value in self.content:
            with contextlib.suppress(Exception):  # a form's fields, for one, are not of the body's type
                value = self.get_data(key)
            lines.append(f"{key}: {value}")
        return "\n".join(lines)

    def is_empty(self) -> bool:
        """True for the warm-up call. A request with an empty body still has an entry."""
        return self.content.is_empty()

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        """Look a property up in any case, as suits HTTP headers."""
        if key in self.properties:
            return self.properties[key]
        return next((value for name, value in self.properties.items() if name.lower() == key.lower()), None)

    def get_content(self) -> PairList:
        return self.content

    def get_function_name(self) -> str | None:
        return self.function_name

    def contains_key(self, key: str) -> bool:
        return key in self.content.keys

    def get_as_bytes(self, key: str | None = None) -> Any:
        """The entry `key`. With no key, the entry `data`, else the first one. None if there is no content."""
        if self.is_empty():
            return None
        if key is not None and not self.contains_key(key):
            raise KeyError(f"The input has no entry {key!r}")
        value = self.content.get("data" if key is None else key)
        return self.content.value_at(0) if value is None else value

    def get_as_string(self, key: str | None = None) -> str:
        return str(self.get_as_bytes(key), "utf-8-sig")

    def get_as_json(self, key: str | None = None) -> Any:
        return json.loads(self.get_as_bytes(key))

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(self.get_as_string(key), newline="")))

    # numpy and Pillow are imported on first use, which keeps `import djl_python` light.

    def get_as_image(self, key: str | None = None) -> Any:
        from PIL import Image

        return Image.open(io.BytesIO(self.get_as_bytes(key)))

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        from djl_python.np_util import from_nd_list

        return from_nd_list(self.get_as_bytes(key))

    def get_as_npz(self, key: str | None = None) -> list[Any]:
        return self.get_as_numpy(key)  # which tells the two formats apart

    def get_data(self, key: str | None = None) -> Any:
        """The entry, decoded as its content type says."""
        content_type = (self.get_property("Content-Type") or "").lower()
        for prefix, read in (
            (("tensor/ndlist", "tensor/npz"), self.get_as_numpy),
            ("application/json", self.get_as_json),
            ("text/", self.get_as_string),
            ("image/", self.get_as_image),
        ):
            if content_type.startswith(prefix):
                return read(key)
        return self.get_as_bytes(key)

    def is_batch(self) -> bool:
        return BATCH_SIZE in self.properties

    def get_batch_size(self) -> int:
        return int(self.properties.get(BATCH_SIZE, 1))

    def get_batches(self) -> list["Input"]:
        """One Input for each item, holding only that item's properties and content."""
        if not self.is_batch():
            return [self]
        items = [Input() for _ in range(self.get_batch_size())]
        for name, value in self.properties.items():
            if place := split_item_key(name):
                items[place[0]].properties[place[1]] = value
        for key, value in self.content:
            if place := split_item_key(key or ""):
                items[place[0]].content.add(place[1], value)
        return items
