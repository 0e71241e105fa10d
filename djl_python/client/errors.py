"""Why a call failed."""


class Error(Exception):
    status: int | None = None  # of the reply, if there was one
    field: str | None = None  # the argument at fault, if one is
    retry_after: float | None = None  # the seconds that the server asked to be left alone


class BadRequest(Error, ValueError):
    """The same call would fail again."""


class Unauthorized(Error):
    """The API key is missing or wrong."""


class NotFound(Error):
    """The server has no such model, or the URL is not a server's root."""


class Unavailable(Error):
    """The server was overloaded, loading or stopping at every try."""


class ServerError(Error):
    """The server or the model failed."""


class ConnectionFailed(Error, ConnectionError):
    """The server cannot be reached, or the connection broke."""


class Timeout(Error, TimeoutError):
    """The server was silent for longer than the client's timeout."""


_BY_STATUS = {401: Unauthorized, 403: Unauthorized, 404: NotFound, 424: ServerError}
_BY_STATUS |= dict.fromkeys((429, 502, 503, 504), Unavailable)


def error_for(status: int | None, message: str, field: str | None = None) -> Error:
    kind = _BY_STATUS.get(status or 0, BadRequest if 400 <= (status or 0) < 500 else ServerError)
    error = kind(message)
    error.status, error.field = status, field
    return error


def bad_argument(field: str | None, problem: str) -> BadRequest:
    error = BadRequest(f"{field}: {problem}" if field else problem)
    error.field = field
    return error
