"""DJL's `error_rate_*` keys: too many errors in a short time fail `/ping` for good, so the host gets replaced."""

import logging
import time
from collections import deque

from frontend.config.server import ServerSettings

logger = logging.getLogger(__name__)


class ErrorRates:
    def __init__(self, settings: ServerSettings) -> None:
        self.exceeded: str | None = None
        rates = {"wlm": settings.error_rate_wlm, "server": settings.error_rate_server, "any": settings.error_rate_any}
        self._recent = {kind: (rate, deque[float](maxlen=rate.events + 1)) for kind, rate in rates.items() if rate}

    def note(self, *kinds: str) -> None:
        for kind in self._recent.keys() & kinds:
            rate, times = self._recent[kind]
            times.append(time.monotonic())
            if len(times) > rate.events and times[-1] - times[0] < rate.window.total_seconds() and not self.exceeded:
                self.exceeded = f"error_rate_{kind} is exceeded"
                logger.error("%s, so /ping fails from now on", self.exceeded)
