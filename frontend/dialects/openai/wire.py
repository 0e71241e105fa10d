"""OpenAI's framing and errors."""

import json
from typing import Any

from frontend.failures import Failure, ModelNotFound, Unauthorized
from protocol.errors import InvalidRequest

DONE = b"data: [DONE]\n\n"

# ASCII only: some clients split lines at U+2028, or decode byte by byte.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def dump(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def event(value: Any) -> bytes:
    return b"data: %s\n\n" % dump(value)


def error_body(failure: Failure) -> dict[str, Any]:
    param, code = None, None
    if isinstance(failure.__cause__, InvalidRequest):
        param, code = failure.__cause__.field, failure.__cause__.code
    elif isinstance(failure, ModelNotFound):
        param, code = "model", "model_not_found"
    elif isinstance(failure, Unauthorized):
        code = "invalid_api_key"
    kind = "invalid_request_error" if failure.status < 424 else "server_error"
    return {"error": {"message": failure.message, "type": kind, "param": param, "code": code}}
