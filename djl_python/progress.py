"""Lets a handler say that a long call is advancing."""

from collections.abc import Callable

_listener: Callable[[str], None] | None = None


def report_progress(text: str = "") -> None:
    """Restart the current call's timeout, from any thread. During the load, the text is shown to the operator."""
    if _listener:
        _listener(text)


def set_progress_listener(listener: Callable[[str], None]) -> None:
    global _listener
    _listener = listener
