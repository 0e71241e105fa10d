"""The OpenAPI document of a listener, made from its route table."""

from typing import Any

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from frontend.api.djl.errors import DJL
from frontend.http.operation import Operation
from frontend.http.state import state_of
from protocol import RELEASE

_Json = dict[str, Any]
_SWAGGER_UI = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui"
_SWAGGER_PAGE = f"""<!doctype html><title>Rollserve</title><link rel="stylesheet" href="{_SWAGGER_UI}.css">
<div id="api"></div><script src="{_SWAGGER_UI}-bundle.js"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#api", deepLinking: true}})</script>"""


async def _serve_document(request: Request) -> Response:
    return JSONResponse(describe(request.app.routes, bool(state_of(request).keys)))


async def _serve_docs(request: Request) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(_SWAGGER_PAGE)
    return await _serve_document(request)


ROUTES = [
    Operation(DJL, "GET", "/docs", _serve_docs, "This document; in a browser, as a page", reply=_Json),
    Operation(DJL, "GET", "/openapi.json", _serve_document, "This document", reply=_Json),
]


def describe(operations: list[Operation], has_keys: bool) -> _Json:
    kinds = [
        kind for each in operations for kind in (each.body, each.reply, each.event, each.dialect.error_shape) if kind
    ]
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in dict.fromkeys(kinds)],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    paths: dict[str, _Json] = {}
    for operation in operations:
        for method in operation.listed_methods:
            entry = _describe_operation(operation, schemas)
            if operation.body and method not in ("GET", "DELETE"):
                entry["requestBody"] = {
                    "required": True,
                    "content": {operation.body_type: {"schema": schemas[operation.body]}},
                }
            if has_keys and operation.needs_key:
                entry["security"] = [{"apiKey": []}]
            paths.setdefault(operation.path_format, {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Rollserve", "version": RELEASE},
        "paths": paths,
        "components": {
            "schemas": definitions.get("$defs", {}),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_operation(operation: Operation, schemas: dict[Any, _Json]) -> _Json:
    in_query = operation.query.model_json_schema()["properties"] if operation.query else {}
    parameters = [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in operation.param_convertors
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()),
    ]
    content = _as_json(schemas[operation.reply]) if operation.reply else {}
    if operation.event:
        content[operation.dialect.stream_type] = {
            "schema": {"type": "string"},
            "x-event-data": schemas[operation.event],
        }
    responses = {
        "2XX": {"description": "Success"} | ({"content": content} if content else {}),
        "default": {"description": "An error", "content": _as_json(schemas[operation.dialect.error_shape])},
    }
    return {
        "summary": operation.summary,
        "tags": [operation.dialect.name],
        "parameters": parameters,
        "responses": responses,
    }


def _as_json(schema: _Json) -> _Json:
    return {"application/json": {"schema": schema}}
