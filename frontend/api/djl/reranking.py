"""A cross-encoder on DJL's routes: pairs of texts in, their scores out, in the same order."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.encoding import Encoding, EncodingResponse, Rows, to_scores
from frontend.http.framing import dump, json_array
from frontend.models.handshake import EncoderModel
from frontend.models.model import ServedModel
from protocol.errors import InvalidRequest
from protocol.wire.encoding import MAX_INPUTS

PAIR_FIELDS = ("text", "text_pair"), ("key", "value")


class Pairs(NamedTuple):
    field: str
    texts: list[tuple[str, str]]
    is_single: bool


def read_pairs(body: Any) -> Pairs | None:
    """None for a body in another shape, such as a pipeline's `inputs`."""
    if isinstance(body, dict) and "inputs" not in body and body.keys() & {"query", "texts"}:
        if not isinstance(texts := body.get("texts"), list):
            raise InvalidRequest("texts", "must be a list of strings")
        query = _check_text("query", body.get("query"))
        return Pairs("texts", [(query, _check_text("texts", text)) for text in _check_count("texts", texts)], False)
    if isinstance(body, list):
        return Pairs("text", list(map(_read_pair, _check_count(None, body))), False)
    is_pair = isinstance(body, dict) and "inputs" not in body and any(first in body for first, _ in PAIR_FIELDS)
    return Pairs("text", [_read_pair(body)], True) if is_pair else None


async def score(request: Request, model: ServedModel, encoder: EncoderModel, pairs: Pairs) -> Response:
    def render_row(logits: Iterable[float]) -> bytes:
        return dump([to_scores([logit])[0] if encoder.info.sigmoid else logit for logit in logits])

    def render(rows: Rows) -> Iterable[bytes]:
        return map(render_row, rows) if pairs.is_single else json_array(map(render_row, rows))

    encoding = Encoding(request, model, encoder)
    await encoding.submit(pairs.field, pairs.texts, encoder.info.cut())
    return EncodingResponse(encoding, render)


def _read_pair(given: Any) -> tuple[str, str]:
    for first, second in PAIR_FIELDS:
        if isinstance(given, dict) and first in given:
            return _check_text(first, given[first]), _check_text(second, given.get(second))
    raise InvalidRequest(None, "Each pair must be an object with text and text_pair, or with key and value")


def _check_text(field: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise InvalidRequest(field, "must be a text that is not empty")
    return value


def _check_count(field: str | None, values: list[Any]) -> list[Any]:
    if not 0 < len(values) <= MAX_INPUTS:
        raise InvalidRequest(field, f"There are {len(values)} pairs; there must be 1 to {MAX_INPUTS}")
    return values
