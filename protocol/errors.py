"""Errors whose message is meant for the user, with no traceback."""

from pydantic import ValidationError

from protocol.validation import describe

PARSE_FAILURE = "Input Parsing failed. "  # on DJL's routes, the error for any bad body begins so


class LoadError(Exception):
    """A model cannot start, for a reason that its operator can fix."""

    status = 500  # for a load that was asked for over HTTP

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status or self.status


class ProtocolError(Exception):
    """The other process sent something malformed."""


class InvalidRequest(ValueError):
    """A request that cannot be served as it stands."""

    def __init__(self, field: str | None, problem: str, code: str | None = None) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem
        self.code = code

    def __reduce__(self) -> tuple[type["InvalidRequest"], tuple[str | None, str, str | None]]:
        return InvalidRequest, (self.field, self.problem, self.code)

    @classmethod
    def from_validation(cls, error: ValidationError) -> "InvalidRequest":
        path, problem, value = describe(error)
        if path and isinstance(value, str | int | float):
            problem += f", got {shorten(repr(value[:100] if isinstance(value, str) else value))}"
        return cls(".".join(map(shorten, path)) or None, problem)


def shorten(text: str, limit: int = 80) -> str:
    """Cut text that an error message quotes."""
    return text if len(text) <= limit else text[:limit] + "..."


def missing_extra(what: str, package: str, extra: str) -> str:
    return f"{what} needs {package}, which comes with Rollserve's {extra} extra: pip install {package}"
