"""Build the outputs of an async handler."""

import json
from collections.abc import Mapping
from typing import Any

from djl_python.outputs import Output


def create_non_stream_output(
    data: Any, properties: Mapping[str, Any] | None = None, error: str | None = None, code: int | None = None
) -> Output:
    output = _create_output(data, True, error, code, "application/json")
    output.properties |= properties or {}
    return output


def create_stream_chunk_output(
    data: Any, last_chunk: bool, error: str | None = None, code: int | None = None
) -> Output:
    return _create_output(data, last_chunk, error, code, "application/jsonlines")


def _create_output(data: Any, last: bool, error: str | None, code: int | None, content_type: str) -> Output:
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    fields = {"data": f"{text}\n", "last": last, "error": error, "code": code}
    item = Output.binary_encode({key: value for key, value in fields.items() if value is not None})
    return Output().add_property("Content-Type", content_type).add(item)
