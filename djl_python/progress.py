"""Lets a handler say that a long call is advancing, and learn that nobody waits for it."""

from collections.abc import Callable

Report = Callable[[str], None]  # hears of each stage of a load

_listener: Report | None = None
_is_abandoned: Callable[[], bool] | None = None


def report_progress(text: str = "") -> None:
    """Restart the current call's timeout, from any thread. During the load, the text is shown to the operator."""
    if _listener:
        _listener(text)


def is_abandoned() -> bool:
    """Whether the client of the current plain call has left."""
    return bool(_is_abandoned and _is_abandoned())


def set_progress_listener(listener: Report, abandoned: Callable[[], bool] | None = None) -> None:
    global _listener, _is_abandoned
    _listener, _is_abandoned = listener, abandoned
