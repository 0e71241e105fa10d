"""Anthropic's errors."""

from typing import Literal

from frontend.api.answering import Json
from frontend.failures import Failure, Overloaded, Unprocessable
from frontend.http.framing import ReplySchema
from frontend.http.operation import Dialect
from protocol.wire.generation import OVERFLOW, TOO_LONG

_OVERLOADED = 529
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    _OVERLOADED: "overloaded_error",
}


class AnthropicError(ReplySchema):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


def render_error(failure: Failure, _: object = None) -> tuple[int, Json]:
    status, message = _OVERLOADED if isinstance(failure, Overloaded) else failure.status, failure.message
    if isinstance(failure, Unprocessable) and failure.code == OVERFLOW and TOO_LONG in message:
        message = message[message.index(TOO_LONG) :]  # Claude Code knows it by how it begins
    kind = _TYPES.get(status, "invalid_request_error" if status < 424 else "api_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


ANTHROPIC = Dialect("Anthropic", AnthropicError, render_error)
