"""What every request passes before its route, and every response after it."""

import re
import uuid
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import unquote

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import Message, Receive, Scope, Send

from frontend.config.keys import KeyEntry
from frontend.failures import BadApiKey, ClientLeft, Failure, Forbidden
from frontend.http.api_keys import ApiKeys
from frontend.http.job_response import SERVER_SEND
from frontend.http.operation import Operation
from frontend.http.state import AppState
from frontend.jobs.caller import CURRENT_REQUEST, Caller, RequestRecord

Refuse = Callable[[Request, Failure], Awaitable[Response]]

METRICS_PATHS = "/metrics", "/server/metrics"
OWN_REQUEST = "rollserve.tenant"  # in the scope of a batch's request: whose it is

_TRACE_HEADERS = "traceparent", "tracestate"
_SPARE_SLASH = re.compile(rb"(?<!/models)(?<!/predictions)/(?=/)")  # a model's id may be an absolute path
_PREFLIGHT = JSONResponse({})
_TO_THE_PAGE = RedirectResponse("../ui")  # its links are relative, so it cannot be served at `/ui/` too


class Middleware:
    """Checks the API key before any routing, so that no route can forget to."""

    def __init__(self, app: Starlette, routes: list[Operation], app_state: AppState, refuse: Refuse) -> None:
        self._app, self._state, self._refuse = app, app_state, refuse
        self._monitoring = _addresses(route for route in routes if route.is_monitoring)
        self._open = _addresses(route for route in routes if not route.needs_key)
        settings = app_state.settings
        self._id_header = settings.request_id_header_key.lower().encode()
        fixed = {
            b"cache-control": "no-store",
            b"access-control-allow-origin": settings.cors_allowed_origin,
            b"access-control-allow-methods": settings.cors_allowed_methods,
            b"access-control-allow-headers": settings.cors_allowed_headers,
        }
        self._headers = [(name, value.encode()) for name, value in fixed.items() if value]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = _header(scope, self._id_header) or str(uuid.uuid4()).encode()
        scope[SERVER_SEND], scope["app"] = send, self._app
        scope["state"] = {
            "request_id": request_id.decode("latin-1"),
            "tenant": "",
            "body_bytes": 0,
        }

        record = RequestRecord(
            scope["state"]["request_id"], scope["method"], scope["path"], self._state.observer.observe
        )
        record.is_background = OWN_REQUEST in scope
        CURRENT_REQUEST.set(scope["state"].setdefault("record", record))

        async def send_completed(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                self._complete(message, scope, request_id)
            await send(message)

        if scope["method"] == "OPTIONS":  # browsers send it without credentials
            await _PREFLIGHT(scope, receive, send_completed)
        elif (path := scope["path"]) == "/ui/":
            await _TO_THE_PAGE(scope, receive, send_completed)
        else:
            if "//" in path or path.endswith("/"):
                _drop_spare_slashes(scope)
            await self._admit(scope, receive, send_completed, record)

    async def _admit(self, scope: Scope, receive: Receive, send: Send, record: RequestRecord) -> None:
        app_state, address = self._state, (scope["method"], scope["path"])
        is_work = address not in self._monitoring
        if traces := app_state.observer.traces:
            record.server, record.keeps_text = scope.get("server"), traces.captures_text
            record.trace_headers = {name: _header(scope, name.encode()).decode("latin-1") for name in _TRACE_HEADERS}
        try:
            if app_state.keys and address not in self._open:
                record.caller = _identify(scope, app_state.keys)
                _check_role(record.caller.entry, address[1] in METRICS_PATHS)
            if is_work:
                app_state.traffic.enter()
        except Failure as failure:
            await (await self._refuse(Request(scope), failure))(scope, receive, send)
            if is_work:
                record.release()
            return
        try:
            await self._app(scope, receive, send)
        finally:
            if is_work:
                app_state.traffic.leave(scope["state"]["body_bytes"])
                record.status = record.status or ClientLeft.status
                record.release()

    def _complete(self, start: Message, scope: Scope, request_id: bytes) -> None:
        own = dict(start["headers"])
        closing = [(b"connection", b"close")] if self._state.traffic.is_draining else []
        common = [pair for pair in ((self._id_header, request_id), *self._headers, *closing) if pair[0] not in own]
        start["headers"] = [*start["headers"], *common]
        if (scope["method"], scope["path"]) not in self._monitoring:
            self._count(start["status"], scope["state"].get("is_unavailable", False))

    def _count(self, status: int, is_unavailable: bool) -> None:
        metrics, error_rates = self._state.registry.services.metrics, self._state.error_rates
        metrics.count(f"Response_{status // 100}XX")
        if is_unavailable:
            metrics.count("WlmError")
            error_rates.note("wlm", "any")
        elif status >= 500 or status == 424:
            metrics.count("ServerError")
            error_rates.note("server", "any")
        # A client that left, or that its key does not let in, must not be able to fail `/ping`.
        elif 400 <= status < 499 and not (status in (401, 403, 429) and self._state.keys):
            error_rates.note("any")


def _identify(scope: Scope, keys: ApiKeys) -> Caller:
    """Handlers see the headers, but never one of our keys."""
    offered = _header(scope, b"authorization"), _header(scope, b"x-api-key")
    if not (caller := keys.find_tenant(scope[OWN_REQUEST]) if OWN_REQUEST in scope else keys.identify(*offered)):
        raise BadApiKey("The API key has been removed")
    scope["state"]["tenant"] = caller.tenant
    scope["headers"] = [
        (name, value)
        for name, value in scope["headers"]
        if name != b"authorization" and not (name == b"x-api-key" and keys.find(value))
    ]
    return caller


def _check_role(key: KeyEntry, reads_metrics: bool) -> None:
    """The management routes ask for more."""
    if key.role not in ("admin", "metrics" if reads_metrics else "inference"):
        raise Forbidden(f"The key {key.name} is only for {key.role}")


def _drop_spare_slashes(scope: Scope) -> None:
    """They come from joining a base URL and a path, in clients that often follow no redirect. `%2F` stays."""
    scope["raw_path"] = _SPARE_SLASH.sub(b"", scope["raw_path"]).rstrip(b"/") or b"/"
    scope["path"] = unquote(scope["raw_path"].decode())


def _addresses(routes: Iterable[Operation]) -> set[tuple[str, str]]:
    return {(method, route.path) for route in routes for method in route.methods or ()}


def _header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")
