"""The ASGI application of one listener: its routes, and errors in the shape of the route that was asked."""

import json
import uuid

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from frontend.config.server import ServerSettings
from frontend.dialects import djl, health, management
from frontend.dialects.openai import routes as openai_routes
from frontend.dialects.openai import wire as openai_wire
from frontend.exchange import SERVER_SEND
from frontend.failures import BadRequest, Failure, MethodNotAllowed, Overloaded, RouteNotFound, Unavailable
from frontend.site import Site, site_of
from protocol import RELEASE
from protocol.errors import shorten

_UNCOUNTED_PATHS = {route.path for route in health.ROUTES}


def create_app(site: Site) -> ASGIApp:
    routes: list[BaseRoute] = [*djl.ROUTES, *openai_routes.ROUTES] if site.serves_inference else []
    routes += [*health.ROUTES, *(management.ROUTES if site.serves_management else [])]
    app = FastAPI(title="Rollserve", version=RELEASE, openapi_url=None, routes=routes)
    app.state.site = site
    for kind in (Failure, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond_with_error)
    return _with_common_duties(app, site)


async def _respond_with_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case Failure():
            failure = error
        case HTTPException(status_code=405):
            failure = MethodNotAllowed(f"{shorten(path)} does not take {request.method}")
        case HTTPException():
            failure = RouteNotFound(f"There is no route {shorten(path)}")
        case ClientDisconnect():
            failure = BadRequest("The client disconnected")
        case _:
            failure = Failure("The server failed; its log has the cause")
    request.state.failure = failure
    if path.startswith("/v1/"):
        status, body = failure.status, openai_wire.error_body(failure)
    else:
        status = _configured_status(failure, site_of(request).settings)
        body = djl.error_body(failure) | {"code": status}
    return Response(json.dumps(body), status, failure.headers, "application/json")


def _configured_status(failure: Failure, settings: ServerSettings) -> int:
    if isinstance(failure, Unavailable):
        return settings.throttle_error_http_code if isinstance(failure, Overloaded) else settings.wlm_error_http_code
    if type(failure) is BadRequest:
        return settings.bad_request_http_code
    return settings.server_error_http_code if type(failure) is Failure and failure.status == 500 else failure.status


def _with_common_duties(app: ASGIApp, site: Site) -> ASGIApp:
    """Give every response its request id and the fixed headers, answer OPTIONS, and count statuses."""
    settings, preflight = site.settings, JSONResponse({})
    id_header = settings.request_id_header_key.lower().encode()
    fixed = {
        b"cache-control": "no-store",
        b"access-control-allow-origin": settings.cors_allowed_origin,
        b"access-control-allow-methods": settings.cors_allowed_methods,
        b"access-control-allow-headers": settings.cors_allowed_headers,
    }
    headers = [(name, value.encode()) for name, value in fixed.items() if value]

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = next((value for name, value in scope["headers"] if name == id_header), b"")
        request_id = request_id or str(uuid.uuid4()).encode()
        scope[SERVER_SEND] = send
        scope["state"] = {"request_id": request_id.decode("latin-1")}

        async def send_completed(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = dict(message["headers"])
                common = [pair for pair in ((id_header, request_id), *headers) if pair[0] not in own]
                message["headers"] = [*message["headers"], *common]
                if scope["path"] not in _UNCOUNTED_PATHS:
                    _count(site, message["status"], scope["state"].get("failure"))
            await send(message)

        await (preflight if scope["method"] == "OPTIONS" else app)(scope, receive, send_completed)

    return serve


def _count(site: Site, status: int, failure: Failure | None) -> None:
    metrics = site.registry.services.metrics
    metrics.count(f"Response_{status // 100}XX")
    if isinstance(failure, Unavailable):
        metrics.count("WlmError")
        site.error_rates.note("wlm", "any")
    elif status >= 500 or status == 424:
        metrics.count("ServerError")
        site.error_rates.note("server", "any")
    elif 400 <= status < 499:  # 499 is a client that left
        site.error_rates.note("any")
