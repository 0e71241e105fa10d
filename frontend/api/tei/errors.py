"""TEI's errors, which are TGI's with other names."""

from typing import Literal

from frontend.failures import Failure, Overloaded, ServiceUnavailable, Unprocessable, WrongKind
from frontend.http.framing import ReplySchema
from frontend.http.operation import Dialect


class TeiError(ReplySchema):
    error: str
    error_type: Literal["Empty", "Validation", "Backend", "Overloaded", "Unhealthy"]


def _render_error(failure: Failure) -> tuple[int, dict[str, str]]:
    status, kind = failure.status, "Validation" if failure.status < 424 else "Backend"
    if isinstance(failure, Unprocessable):
        status, kind = (400, "Empty") if failure.code == "empty" else (422, "Validation")
    elif status == 429:
        kind = "Overloaded"
    elif isinstance(failure, WrongKind):
        status, kind = 424, "Backend"
    elif isinstance(failure, ServiceUnavailable):
        status, kind = (429, "Overloaded") if isinstance(failure, Overloaded) else (503, "Unhealthy")
    return status, {"error": failure.message, "error_type": kind}


TEI = Dialect("TEI", TeiError, lambda failure, _: _render_error(failure))
