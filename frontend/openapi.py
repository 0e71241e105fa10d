"""The OpenAPI document of a listener, made from its route table."""

from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from frontend.operation import Operation
from frontend.site import site_of
from protocol import RELEASE

_Json = dict[str, Any]


async def _serve_document(request: Request) -> Response:
    return JSONResponse(describe(request.app.routes, bool(site_of(request).keys)))


ROUTES = [Operation("GET", "/openapi.json", _serve_document, "This document")]


def describe(operations: list[Operation], has_keys: bool) -> _Json:
    models = dict.fromkeys(operation.body for operation in operations if operation.body)
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, _Json] = {}
    for operation in operations:
        for method in operation.listed_methods:
            entry = _describe_operation(operation)
            if operation.body and method not in ("GET", "DELETE"):
                schema = references[operation.body, "validation"]
                entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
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


def _describe_operation(operation: Operation) -> _Json:
    in_query = operation.query.model_json_schema()["properties"] if operation.query else {}
    parameters = [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in operation.param_convertors
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()),
    ]
    responses = {"200": {"description": "Success"}, "default": {"description": "An error that names its cause"}}
    return {"summary": operation.summary, "parameters": parameters, "responses": responses}
