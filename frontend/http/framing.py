"""JSON and server-sent events, as every typed dialect writes them."""

import asyncio
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict
from starlette.responses import Response

from protocol.json.writer import WrittenArray, write_in_parts

STREAM_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
JSON_HEADERS = {"content-type": "application/json"}

# ASCII only: some clients split lines at U+2028, or decode byte by byte.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class ReplySchema(BaseModel):
    """Describes a reply in the OpenAPI document. Replies themselves are built as dicts, which is faster."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)


def dump(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def dump_each(values: Iterable[Any]) -> bytes:
    """An array, which a thread can write without holding the GIL throughout."""
    return b"[%s]" % b",".join([dump(value) for value in values])


def dump_in_parts(value: Any) -> Iterator[bytes]:
    """For a value that may be large. `write_in_parts` says what it may hold."""
    return map(str.encode, write_in_parts(value, _ENCODER))


def written_array(start: WrittenArray | None = None) -> WrittenArray:
    return WrittenArray(_ENCODER, start)


def event(value: Any) -> bytes:
    return b"data: %s\n\n" % dump(value)


def named_event(value: dict[str, Any]) -> bytes:
    """Its name is its `type`."""
    return b"event: %s\n%s" % (value["type"].encode(), event(value))


def event_in_parts(value: Any) -> Iterator[bytes]:
    return itertools.chain([b"data: "], dump_in_parts(value), [b"\n\n"])


async def long_json_response(value: Any) -> Response:
    """Other tasks get the event loop between its parts."""
    body = bytearray()
    for part in dump_in_parts(value):
        body += part
        await asyncio.sleep(0)
    return Response(memoryview(body), headers=JSON_HEADERS)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(dump(value), status, JSON_HEADERS)


def json_array(values: Iterable[bytes | Iterable[bytes]]) -> Iterator[bytes]:
    """A value is JSON, or the parts of it."""
    yield b"["
    for index, value in enumerate(values):
        if index:
            yield b","
        yield from [value] if isinstance(value, bytes) else value
    yield b"]"
