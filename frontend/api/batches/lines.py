"""A batch's input file, checked line by line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from frontend.http.framing import dump
from protocol.config.settings import JsonLimits
from protocol.json.schema import Schema, parse_json_object

MAX_LINES = 50_000
_NOT_IN_A_BATCH = "stream", "stream_options", "background"


class _InputLine(Schema):
    custom_id: str = Field(min_length=1, max_length=512)
    method: Literal["POST"]
    url: str
    body: dict[str, Any]


class BatchLine(NamedTuple):
    number: int
    custom_id: str
    body: bytes


class BadLine(Exception):
    def __init__(self, code: str, line: int | None, message: str) -> None:
        self.described = {"code": code, "line": line, "message": message, "param": None}


def read_lines(path: Path, endpoint: str, limits: JsonLimits) -> Iterator[BatchLine]:
    """Blank lines do not count. Raises BadLine."""
    seen: set[str] = set()
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.strip(b"\xef\xbb\xbf \t\r\n"):
                continue
            try:
                line = _InputLine.parse(parse_json_object(text, limits))
                body = dump({name: each for name, each in line.body.items() if name not in _NOT_IN_A_BATCH})
            except ValueError as error:
                raise BadLine("invalid_json_line", number, str(error)) from None
            if line.url != endpoint:
                raise BadLine("invalid_url", number, f"url: must be the batch's endpoint, {endpoint}")
            if line.custom_id in seen:
                raise BadLine("duplicate_custom_id", number, "custom_id: an earlier line has the same")
            if len(seen) == MAX_LINES:
                raise BadLine("too_many_tasks", number, f"The file has more than {MAX_LINES} requests")
            seen.add(line.custom_id)
            yield BatchLine(number, line.custom_id, body)
    if not seen:
        raise BadLine("empty_file", None, "The file has no requests")
