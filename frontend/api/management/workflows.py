"""DJL's routes for workflows. It counts each model as a workflow too, so most are the models' routes."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.api.management.models import describe, register, route, scale, unregister
from frontend.api.management.schema import Page, Registration, Scaling
from frontend.http.state import state_of


async def list_workflows(request: Request, fields: dict[str, Any]) -> Response:
    registry = state_of(request).registry
    sources = [each.source for each in registry.workflows] + [
        each.source for each in registry if not each.source.workflow
    ]
    listed = [{"workflowName": each.name} | ({"version": each.version} if each.version else {}) for each in sources]
    return JSONResponse(Page.parse(fields).cut("workflows", listed))


ROUTES = [
    route("GET", "/workflows", list_workflows, "List the workflows", Page),
    route("POST", "/workflows", register, "Register a workflow", Registration),
    *(
        operation
        for path in ("/workflows/{name}", "/workflows/{name}/{version}")
        for operation in (
            route("GET", path, describe, "Describe a workflow's models"),
            route("PUT", path, scale, "Scale a workflow's models", Scaling),
            route("DELETE", path, unregister, "Unregister a workflow"),
        )
    ),
]
