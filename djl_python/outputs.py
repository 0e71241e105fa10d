"""What a handler returns."""

import datetime
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from djl_python.pair_list import PairList
from protocol.wire.batch import encode_map


def _to_plain(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if hasattr(value, "tolist"):  # numpy's arrays and scalars, without importing numpy
        return value.tolist()
    raise TypeError(f"A value of type {type(value).__name__} cannot be written as JSON")


def _outputs_line(item: Any) -> bytes:
    return json.dumps({"outputs": item}, ensure_ascii=False, default=_to_plain).encode() + b"\n"


def to_bytes(value: Any) -> bytes:
    """Text as UTF-8, bytes as they are, anything else as JSON."""
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else Output._encode_json(value)


class Output:
    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code = code
        self.message = message
        self.properties: dict[str, Any] = {}
        self.content = PairList()
        self.stream_content: Iterable[Any] | None = None
        self.stream_output_formatter: Callable[[Any], Any] | None = None
        self.finalize_function: Callable[[], Any] | None = None

    def __str__(self) -> str:
        return json.dumps({"code": self.code, "message": self.message, "properties": self.properties}, default=str)

    def set_code(self, code: int) -> Self:
        self.code = code
        return self

    def set_message(self, message: str) -> Self:
        self.message = message
        return self

    def add_property(self, key: str, val: Any) -> Self:
        self.properties[key] = val
        return self

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return self.properties.get(key)

    def add(self, value: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        self.content.add(key if batch_index is None else f"batch_{batch_index}.{key or ''}", to_bytes(value))
        return self

    def add_as_json(self, val: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(self._encode_json(val), key, batch_index)

    def add_as_numpy(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        from djl_python.np_util import to_nd_list

        return self.add(to_nd_list(np_list), key, batch_index)

    def add_as_npz(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        from djl_python.np_util import to_npz

        return self.add(to_npz(np_list), key, batch_index)

    def add_as_string(self, text: str, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(str(text), key, batch_index)

    def finalize(self, finalize_function: Callable[..., Any], *args: Any) -> Self:
        """Have a function called after the reply is sent."""
        self.finalize_function = functools.partial(finalize_function, *args)
        return self

    def execute_finalize(self) -> Any:
        return self.finalize_function() if self.finalize_function else None

    def add_stream_content(
        self, stream_content: Iterable[Any], output_formatter: Callable[[Any], Any] | None = _outputs_line
    ) -> Self:
        """Send one chunk for each item, in place of the content. With no formatter, items are encoded as by `add`."""
        self.stream_content = stream_content
        self.stream_output_formatter = output_formatter
        return self

    def error(self, error: str, code: int = 424, message: str = "invoke handler failure") -> Self:
        self.set_code(code).set_message(message).add_property("content-type", "application/json")
        return self.add_as_json({"code": code, "message": message, "error": error})

    @staticmethod
    def binary_encode(data: Mapping[str, object]) -> bytes:
        """Encode one position's reply to a rolling step."""
        return encode_map(data)

    @staticmethod
    def _encode_json(val: Any) -> bytes:
        text = json.dumps(val, ensure_ascii=False, allow_nan=False, indent=2, separators=(",", ":"), default=_to_plain)
        return text.encode()
