"""What is told of each request when it ends: a line in the log, its key's usage, and a span."""

import datetime
import json
import logging
import re
import sys
import time
from typing import Any

from prometheus_client import Counter

from frontend.config.server import ServerConfig
from frontend.jobs.caller import RequestRecord
from frontend.metrics.prometheus import Metrics
from frontend.metrics.telemetry import start_telemetry
from protocol.errors import shorten

logger = logging.getLogger(__name__)

_KINDS = {"input": "input_tokens", "cached": "cached_tokens", "output": "tokens"}
_PLAIN = re.compile(r"[\w./:@-]+", re.ASCII)
_LONGEST_VALUE = 256


class RequestObserver:
    def __init__(self, config: ServerConfig, metrics: Metrics) -> None:
        self._format = config.settings.request_log
        self._requests = Counter("KeyRequests", "Requests, by API key", ["Key", "Status"], registry=metrics.registry)
        self._tokens = Counter("KeyTokens", "Tokens, by API key", ["Key", "Model", "Kind"], registry=metrics.registry)
        self.traces = start_telemetry(config.environment)

    def observe(self, record: RequestRecord) -> None:
        key = record.caller.entry.name if record.caller else None
        counts = {kind: record.count(name) for kind, name in _KINDS.items()}
        self._requests.labels(key or "", record.status).inc()
        for kind, count in counts.items():
            if count:
                self._tokens.labels(key or "", record.model, kind).inc(count)
        if self.traces:
            self.traces.observe(record)
        if self._format == "off":
            return
        fields = {
            "id": shorten(record.id, _LONGEST_VALUE),
            "key": key,
            "model": record.model,
            "method": record.method,
            "route": shorten(record.path, _LONGEST_VALUE),
            "status": record.status,
            **{f"{kind}_tokens": count if record.jobs else None for kind, count in counts.items()},
            "queue_ms": _milliseconds(record.queue_seconds),
            "first_token_ms": _milliseconds(record.first_token_seconds),
            "total_ms": _milliseconds(time.monotonic() - record.began_at),
            "finish_reason": record.finish_reason,
        } | ({"body": record.body.decode(errors="replace")} if record.body else {})
        if self._format == "json":
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            print(json.dumps({"time": now} | fields) + "\n", end="", file=sys.stdout, flush=True)
        else:
            logger.info(
                "Request %s", " ".join(f"{name}={_quote(each)}" for name, each in fields.items() if each is not None)
            )


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)


def _quote(value: Any) -> str:
    """A client's text can neither end the line nor pass for another field."""
    return text if _PLAIN.fullmatch(text := str(value)) else json.dumps(text)
