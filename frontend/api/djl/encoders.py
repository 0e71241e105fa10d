"""An encoder's requests on DJL's routes, where only the built-in handler would see them.

A whole body would be one call, which holds the worker to its end. As many short jobs it takes turns with other
requests, and stops when its client leaves. The reply is the one that the handler gives.
"""

import csv
import io
import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl.reranking import read_pairs, score
from frontend.api.encoding import Encoding, EncodingResponse, render_vectors
from frontend.http.bodies import work_on_body
from frontend.http.framing import JSON_HEADERS
from frontend.http.job_response import JobResponse
from frontend.http.state import state_of
from frontend.jobs.job import Job
from frontend.jobs.wakeup import Wakeup
from frontend.models.handshake import EncoderModel
from frontend.models.model import ServedModel
from protocol.config.media import PipelineLimits
from protocol.errors import PARSE_FAILURE, InvalidRequest
from protocol.json.schema import parse_json, parse_json_object
from protocol.wire.encoding import MAX_INPUTS, is_bare_array, read_texts
from protocol.wire.messages import Content

_INPUTS_IN_A_PART = 4  # a pipeline reads them one by one
_MAX_REPEATED_BYTES = 2**10  # of the other fields, which every part repeats
_OTHER_REPLY_TYPES = "text/csv", "tensor/npz", "tensor/ndlist"


async def serve_in_parts(
    request: Request, model: ServedModel, encoder: EncoderModel, properties: dict[str, str], content: Content
) -> Response | None:
    """None for a body that the handler must get whole."""
    gives_features = encoder.info.kind == "embedding" and not encoder.info.batches_raw_calls
    # The handler bounds the tokens of a whole request for features, which it could not do for parts.
    if gives_features or not model.config or model.config.options.bedrock_compat:
        return None
    options, body = model.config.options, dict(content).get("data", b"")
    with model.reserving():
        try:
            ranks = encoder.info.kind == "reranker" or (encoder.info.kind == "classifier" and options.reranks)
            if ranks and (pairs := await work_on_body(request, lambda: read_pairs(_read_any(request, content)))):
                return await score(request, model, encoder, pairs)
            if not body:
                return None
            if encoder.info.kind == "embedding":
                return await _embed(request, model, encoder, body)
            limits = PipelineLimits.parse(model.config.handler_properties())
            parts = await work_on_body(request, lambda: _split(request, body, limits))
        except InvalidRequest as error:
            fields = {"code": 424, "message": "invoke handler failure", "error": f"{PARSE_FAILURE}{error}"}
            return Response(json.dumps(fields, ensure_ascii=False, indent=2, separators=(",", ":")), 424, JSON_HEADERS)
        if not parts:
            return None
        changed = Wakeup()
        jobs = [Job(properties, [("data", part)], changed=changed) for part in parts]
        for job in jobs:
            job.is_repeatable = True
        model.submit(*jobs, has_reserved=True)
        return _JoinedResponse(jobs)


async def _embed(request: Request, model: ServedModel, encoder: EncoderModel, body: bytes) -> Response | None:
    if (given := await work_on_body(request, lambda: _read_texts(request, body, encoder.info.flattens))) is None:
        return None
    encoding = Encoding(request, model, encoder, normalize=encoder.info.normalize)
    await encoding.submit("inputs", read_texts(given), encoder.info.cut())
    if encoder.info.flattens and isinstance(given, str):
        return EncodingResponse(encoding, lambda rows: [to_json(next(rows).tolist())])
    return EncodingResponse(encoding, render_vectors)


def _read_texts(request: Request, body: bytes, takes_text_field: bool) -> Any:
    content_type, limits = request.headers.get("content-type", "").lower(), state_of(request).settings
    try:
        if content_type.startswith("text/plain"):
            return body.decode("utf-8-sig")
        if is_bare_array(body):
            return parse_json(body, limits)
        if content_type.startswith("text/csv"):
            return _read_column(body) if body.count(b",") <= limits.max_json_values else None
    except (UnicodeDecodeError, csv.Error):
        return None
    if fields := _read_fields(request, body):
        return fields["inputs"]
    return parse_json_object(body, limits).get("text") if takes_text_field and _is_json(request) else None


def _read_any(request: Request, content: Content) -> Any:
    """A JSON body, or else the fields of the form and the query."""
    if body := dict(content).get("data"):
        return parse_json(body, state_of(request).settings) if _is_json(request) else None
    return {name: value.decode(errors="replace") for name, value in content}


def _is_json(request: Request) -> bool:
    content_type = request.headers.get("content-type", "json").lower()
    return "json" in content_type or "urlencoded" in content_type


def _read_column(body: bytes) -> list[str] | None:
    """The column `inputs` of a well-formed table. Rows past the limit are not read."""
    lines = io.TextIOWrapper(io.BytesIO(body), "utf-8-sig", newline="")
    rows = list(islice((row for row in csv.reader(lines) if any(map(str.strip, row))), MAX_INPUTS + 2))
    header = [name.strip() for name in rows[0]] if rows else []
    if header.count("inputs") != 1 or any(len(row) != len(header) for row in rows):
        return None
    column = header.index("inputs")
    return read_texts([row[column] for row in rows[1:]])


def _read_fields(request: Request, body: bytes) -> dict[str, Any] | None:
    """Those of a JSON body in LMI's schema."""
    if not _is_json(request):
        return None
    fields = parse_json_object(body, state_of(request).settings)
    is_usual = isinstance(fields.get("parameters"), dict | None) and "messages" not in fields
    return fields if is_usual and fields.get("inputs") is not None else None


def _split(request: Request, body: bytes, limits: PipelineLimits) -> list[bytes] | None:
    """A classifier's list of texts or pairs, as bodies with a few each."""
    fields = None if request.headers.get("accept") in _OTHER_REPLY_TYPES else _read_fields(request, body)
    if not fields or not isinstance(inputs := fields["inputs"], list) or len(inputs) > limits.max_pipeline_inputs:
        return None
    others = {name: fields.get(name) for name in ("parameters", "stream")}
    # Padding changes the last bits, so no part ends inside one of the pipeline's batches.
    batch_size = (others["parameters"] or {}).get("batch_size") or 1
    if not isinstance(batch_size, int) or batch_size < 1:
        return None
    size = batch_size * math.ceil(max(_INPUTS_IN_A_PART, len(inputs) / MAX_INPUTS) / batch_size)
    are_texts = all(isinstance(each, str) or (isinstance(each, dict) and "text" in each) for each in inputs)
    if len(inputs) <= size or not are_texts or len(to_json(others)) > _MAX_REPEATED_BYTES:
        return None
    return [to_json({"inputs": inputs[at : at + size]} | others) for at in range(0, len(inputs), size)]


class _JoinedResponse(JobResponse):
    """The parts' arrays as one, or the reply of the first part that fails."""

    def __init__(self, jobs: list[Job]) -> None:
        super().__init__(jobs)
        self._bodies = [b""] * len(jobs)
        self._failed: int | None = None

    def head(self) -> tuple[int, dict[str, str]]:
        job = self.jobs[self._failed or 0]
        return job.status, job.headers

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        self._bodies[job_index] += chunk
        if self.jobs[job_index].status != 200 and self._failed is None:
            self._failed = job_index
            self._end_jobs()
        return b""

    def render_end(self) -> Iterator[bytes]:
        if self._failed is not None:
            yield self._bodies[self._failed]
            return
        for index, body in enumerate(self._bodies):
            yield (b"," if index else b"[") + body.removeprefix(b"[").removesuffix(b"\n]")
        yield b"\n]"
