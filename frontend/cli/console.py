"""What the operator sees."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from protocol.errors import LoadError
from protocol.system.logs import configure_logging

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOGGED_UPDATES = 5


class Console:
    def __init__(self) -> None:
        configure_logging()
        self._stage = ""
        self._logged_at = 0.0

    def show_progress(self, text: str) -> None:
        """Log each stage, which is the text before any colon. On a terminal its updates overwrite one line."""
        stage, has_count, _ = text.partition(":")
        if has_count and sys.stderr.isatty():
            # The cursor goes back to the margin, so the next log line of either process replaces this one.
            print(f"\x1b[K{text}", end="\r", file=sys.stderr, flush=True)
        elif stage != self._stage or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LOGGED_UPDATES:
            logger.info("%s", text)
            self._stage, self._logged_at = stage, time.monotonic()

    def show_ready(self, example: str) -> None:
        print(f"Ready. Try: {example}", flush=True)

    def show_error(self, message: str) -> None:
        print(f"error: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def explaining_errors() -> Iterator[Console]:
    console = Console()
    try:
        yield console
    except (LoadError, PermissionError) as error:
        console.show_error(str(error))
        sys.exit(1)
