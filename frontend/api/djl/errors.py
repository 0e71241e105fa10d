"""DJL Serving's errors, whose statuses the operator may change."""

from typing import Any

from pydantic import BaseModel

from frontend.config.server import ServerSettings
from frontend.failures import (
    BatchFailed,
    ClientError,
    Failure,
    ItemFailed,
    Overloaded,
    ServiceUnavailable,
    Unprocessable,
)
from frontend.http.operation import Dialect


def _render_error(failure: Failure, settings: ServerSettings) -> tuple[int, dict[str, Any]]:
    status = failure.status
    if isinstance(failure, ServiceUnavailable):
        status = settings.throttle_error_http_code if isinstance(failure, Overloaded) else settings.wlm_error_http_code
    elif type(failure) in (ClientError, Unprocessable):
        status = settings.bad_request_http_code
    elif type(failure) is Failure and status == 500:
        status = settings.server_error_http_code
    return status, error_body(failure) | {"code": status}


class DjlError(BaseModel):
    """The server's own errors have a `type` and a `message`, and a handler's an `error`."""

    code: int | None = None
    type: str | None = None
    message: str | None = None
    error: str | None = None


DJL = Dialect("DJL", DjlError, _render_error)


def error_body(failure: Failure) -> dict[str, Any]:
    if isinstance(failure, ItemFailed):
        return {"code": failure.status, "error": failure.message}
    if isinstance(failure, BatchFailed):
        empty = {"properties": {}, "content": {"keys": [], "values": []}, "cancelled": False}
        return {"code": failure.status, "message": failure.title, "error": failure.message} | empty
    return {"code": failure.status, "type": failure.djl_type, "message": failure.message}
