"""Why a request was not served. Each dialect renders these in its own shape."""

import json
from collections.abc import Mapping

from protocol.errors import InvalidRequest, LoadError

SHUTTING_DOWN = "The server is shutting down"
INTERNAL_ERROR = "The server failed; its log has the cause"


class Failure(Exception):
    """A fault of the server's, or of a request that never reached a handler."""

    status = 500
    djl_type = "InternalServerException"
    headers: Mapping[str, str] = {}

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status or self.status


class ClientError(Failure):
    status = 400
    djl_type = "BadRequestException"


class Unprocessable(ClientError):
    """The body is JSON, but breaks a rule."""

    def __init__(self, invalid: InvalidRequest) -> None:
        super().__init__(str(invalid))
        self.field, self.code = invalid.field, invalid.code


class WrongKind(ClientError):
    """The model cannot do what the route is for."""


class TooLarge(ClientError):
    status = 413


class UnsupportedEncoding(ClientError):
    status = 415
    headers: Mapping[str, str] = {"accept-encoding": "gzip"}


class TooSlow(ClientError):
    status = 408
    headers: Mapping[str, str] = {"connection": "close"}


class ClientLeft(ClientError):
    status = 499

    def __init__(self) -> None:
        super().__init__("The client disconnected")


class BadApiKey(ClientError):
    status = 401
    headers: Mapping[str, str] = {"www-authenticate": "Bearer"}


class Forbidden(ClientError):
    status = 403


class RateLimited(ClientError):
    status = 429

    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(message)
        self.headers = {"retry-after": str(seconds)}


class Conflict(ClientError):
    status = 409


class AdapterRefused(ClientError):
    """With the status that the handler gave, if it was asked."""


class RouteNotFound(Failure):
    status = 404
    djl_type = "ResourceNotFoundException"


class MethodNotAllowed(Failure):
    status = 405
    djl_type = "MethodNotAllowedException"


class ModelNotFound(Failure):
    status = 404
    djl_type = "ModelNotFoundException"


class ServiceUnavailable(Failure):
    status = 503
    djl_type = "WlmException"
    headers: Mapping[str, str] = {"retry-after": "1"}


class Overloaded(ServiceUnavailable):
    djl_type = "WlmCapacityException"


class WaitedTooLong(Overloaded):
    pass


class WorkerLost(ServiceUnavailable):
    """The worker died, hung or spoke nonsense, and must be replaced."""


class WorkerKilled(WorkerLost):
    """By SIGKILL, which comes from outside or from the kernel when memory runs out."""


class ItemFailed(Failure):
    """The handler failed this request alone."""

    status = 424


class BatchFailed(Failure):
    """The handler failed the whole call."""

    status = 424

    def __init__(self, message: str, status: int | None = None, title: str = "Batch inference failed") -> None:
        super().__init__(message, status)
        self.title = title


def as_failure(error: LoadError) -> Failure:
    """For a load that was asked for over HTTP."""
    return (ModelNotFound if error.status == 404 else Failure)(str(error), error.status)


def error_in(body: str | bytes, otherwise: str) -> str:
    """The cause in a JSON body with an `error`, as `Output.error` and Ollama's routes write it."""
    try:
        return str(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return otherwise
