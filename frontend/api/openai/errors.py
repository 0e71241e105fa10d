"""OpenAI's errors and end marker."""

from typing import Any

from frontend.failures import BadApiKey, Failure, ItemFailed, ModelNotFound, RateLimited, Unprocessable
from frontend.http.framing import ReplySchema
from frontend.http.operation import Dialect

DONE = b"data: [DONE]\n\n"


class OpenAiErrorDetail(ReplySchema):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAiError(ReplySchema):
    error: OpenAiErrorDetail


def error_body(failure: Failure) -> dict[str, Any]:
    param, code = None, None
    if isinstance(failure, Unprocessable):
        param, code = failure.field, failure.code
    elif isinstance(failure, ItemFailed) and failure.status == 400 and ": " in failure.message:
        param = failure.message.partition(":")[0]
    elif isinstance(failure, ModelNotFound):
        param, code = "model", "model_not_found"
    elif isinstance(failure, BadApiKey):
        code = "invalid_api_key"
    kind = "invalid_request_error" if failure.status < 424 else "server_error"
    if isinstance(failure, RateLimited):
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    return {"error": {"message": failure.message, "type": kind, "param": param, "code": code}}


OPENAI = Dialect("OpenAI", OpenAiError, lambda failure, _: (failure.status, error_body(failure)))
