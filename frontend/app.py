"""The ASGI application of one listener: its routes, and errors in the shape of the route that was asked."""

import json

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from frontend import openapi
from frontend.config.server import ServerSettings
from frontend.dialects import djl, health, management
from frontend.dialects.openai import routes as openai_routes
from frontend.dialects.openai import wire as openai_wire
from frontend.failures import BadRequest, Failure, MethodNotAllowed, Overloaded, RouteNotFound, Unavailable
from frontend.front_door import FrontDoor
from frontend.operation import Operation
from frontend.site import Site, site_of
from protocol import RELEASE
from protocol.errors import shorten


def route_table(serves_inference: bool = True, serves_management: bool = True) -> list[Operation]:
    inference = [*djl.ROUTES, *openai_routes.ROUTES] if serves_inference else []
    return [*inference, *health.ROUTES, *(management.ROUTES if serves_management else []), *openapi.ROUTES]


def create_app(site: Site) -> ASGIApp:
    routes = route_table(site.serves_inference, site.serves_management)
    app = FastAPI(title="Rollserve", version=RELEASE, openapi_url=None, routes=[*routes])
    app.state.site = site
    for kind in (Failure, HTTPException, Exception):
        app.add_exception_handler(kind, _respond_with_error)
    return FrontDoor(app, site, _respond_with_error)


async def _respond_with_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case Failure():
            failure = error
        case HTTPException(status_code=405):
            failure = MethodNotAllowed(f"{shorten(path)} does not take {request.method}")
        case HTTPException():
            failure = RouteNotFound(f"There is no route {shorten(path)}")
        case _:
            failure = Failure("The server failed; its log has the cause")
    request.state.is_unavailable = isinstance(failure, Unavailable)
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
