"""`/v1/files` and `/v1/batches`. Each API key sees only its own."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from frontend.api.answering import Json
from frontend.api.batches.runner import Batches
from frontend.api.openai.errors import OPENAI
from frontend.failures import RouteNotFound
from frontend.http.bodies import parse_body, read_body, work_on_body
from frontend.http.forms import read_upload
from frontend.http.framing import json_response
from frontend.http.operation import Operation
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema

_MAX_FILE_BYTES = 200 * 10**6
_MAX_BODY = 2**16


class FileUpload(Schema):
    file: bytes = Field(json_schema_extra={"format": "binary"})
    purpose: Literal["batch"]


class NewBatch(Schema):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"]
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        None, max_length=16
    )


class Listing(Schema):
    after: str | None = None
    limit: int = Field(100, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


async def upload(request: Request) -> Response:
    batches, body = _batches_of(request), await read_body(request, _MAX_FILE_BYTES + _MAX_BODY)
    content, filename = await work_on_body(request, lambda: read_upload(request.headers.get("content-type", ""), body))
    fields = dict(content)
    form = FileUpload.parse({"file": fields.get("file"), "purpose": fields.get("purpose", b"")[:64].decode("latin-1")})
    return json_response(await batches.call(batches.store.upload, request.state.tenant, filename[:512], form.file))


async def list_objects(kind: str, request: Request) -> Response:
    batches, asked = _batches_of(request), Listing.parse(dict(request.query_params))
    found = await batches.call(batches.store.list_all, request.state.tenant, kind)
    found = [each for each in found if asked.purpose in (None, each.get("purpose"))][
        :: -1 if asked.order == "asc" else 1
    ]
    ids = [each["id"] for each in found]
    if asked.after and asked.after not in ids:
        raise InvalidRequest("after", f"is no {kind} of this list")
    start = ids.index(asked.after) + 1 if asked.after else 0
    page = found[start : start + asked.limit]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return json_response({"object": "list", "data": page, "has_more": start + len(page) < len(found)} | ends)


async def retrieve(kind: str, request: Request) -> Response:
    return json_response(await _find(kind, request))


async def download(request: Request) -> Response:
    path = _batches_of(request).store.path_of(await _find("file", request))
    return FileResponse(path, media_type="application/octet-stream")


async def delete(request: Request) -> Response:
    batches = _batches_of(request)
    await batches.call(batches.store.delete_file, file := await _find("file", request))
    return json_response({"id": file["id"], "object": "file", "deleted": True})


async def create(request: Request) -> Response:
    batches, tenant = _batches_of(request), request.state.tenant
    asked = NewBatch.parse(await parse_body(request, await read_body(request, _MAX_BODY)))
    file = await batches.call(batches.store.find, tenant, "file", asked.input_file_id)
    return json_response(await batches.create(tenant, file, asked.model_dump()))


async def cancel(request: Request) -> Response:
    return json_response(await _batches_of(request).cancel(request.state.tenant, await _find("batch", request)))


async def _find(kind: str, request: Request) -> Json:
    batches = _batches_of(request)
    return await batches.call(batches.store.find, request.state.tenant, kind, request.path_params["id"])


def _batches_of(request: Request) -> Batches:
    batches: Batches | None = request.app.state.batches
    if not batches:
        raise RouteNotFound("Files and batches need a folder; start the server with --set batch_dir=FOLDER")
    return batches


_route = partial(Operation, OPENAI, reply=Json)
ROUTES = [
    _route("POST", "/v1/files", upload, "Upload a batch's input", body=FileUpload, body_type="multipart/form-data"),
    _route("GET", "/v1/files", partial(list_objects, "file"), "List the files", query=Listing),
    _route("GET", "/v1/files/{id}", partial(retrieve, "file"), "Describe a file"),
    _route("GET", "/v1/files/{id}/content", download, "Download a file", reply=None),
    _route("DELETE", "/v1/files/{id}", delete, "Delete a file"),
    _route("POST", "/v1/batches", create, "Start a batch", body=NewBatch),
    _route("GET", "/v1/batches", partial(list_objects, "batch"), "List the batches", query=Listing),
    _route("GET", "/v1/batches/{id}", partial(retrieve, "batch"), "Describe a batch"),
    _route("POST", "/v1/batches/{id}/cancel", cancel, "Cancel a batch"),
]
