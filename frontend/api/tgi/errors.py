"""TGI's errors. Its clients choose the exception by `error_type`."""

from typing import Literal

from frontend.failures import BatchFailed, Failure, ItemFailed, Overloaded, ServiceUnavailable, Unprocessable
from frontend.http.framing import ReplySchema
from frontend.http.operation import Dialect


class TgiError(ReplySchema):
    error: str
    error_type: Literal["validation", "overloaded", "generation", "incomplete_generation"]


def render_error(failure: Failure) -> tuple[int, dict[str, str]]:
    status, message, kind = failure.status, failure.message, "validation"
    if isinstance(failure, Unprocessable) or (isinstance(failure, ItemFailed) and status == 400):
        status, message = 422, f"Input validation error: {message}"
    elif isinstance(failure, Overloaded):
        status, message, kind = 429, "Model is overloaded", "overloaded"
    elif status == 429:
        kind = "overloaded"
    elif isinstance(failure, ItemFailed | BatchFailed):
        kind = "generation"
    elif isinstance(failure, ServiceUnavailable) or status >= 500:
        kind = "incomplete_generation"
    return status, {"error": message, "error_type": kind}


TGI = Dialect("TGI", TgiError, lambda failure, _: render_error(failure))
COMPUTE_TYPE = {"x-compute-type": "gpu+optimized"}  # a constant of the API, whatever the hardware
