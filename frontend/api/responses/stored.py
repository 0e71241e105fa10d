"""The routes of stored responses, and the ways in which a new request refers to them."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from frontend.api.answering import Json
from frontend.api.openai.errors import OPENAI
from frontend.api.responses.replies import ResponseObject
from frontend.api.responses.store import ResponseStore, StoredItems, StoredResponse
from frontend.failures import RouteNotFound
from frontend.http import framing
from frontend.http.operation import Operation
from frontend.http.state import own_store
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema


def store_of(request: Request) -> ResponseStore:
    stores: dict[str, ResponseStore] = request.app.state.response_stores
    return own_store(request, stores, ResponseStore)


def find_history(store: ResponseStore, response_id: str | None) -> tuple[StoredItems, ...]:
    if not response_id:
        return ()
    if not (response := store.find(response_id)):
        problem = f"Previous response with id {shorten(response_id)!r} not found"
        raise InvalidRequest("previous_response_id", problem, "previous_response_not_found")
    if not response.output:
        raise InvalidRequest("previous_response_id", "that response has not ended yet")
    return response.history


def find_referred(store: ResponseStore, items: list[Json]) -> set[StoredItems]:
    """Where the items may be that these refer to. An id of ours holds that of its response."""
    keys = {str(item.get("id")).partition("_")[2].partition("_")[0] for item in items if _is_reference(item)}
    responses = filter(None, (store.find(f"resp_{key}") for key in keys))
    return {each for response in responses for each in response.history[len(response.inputs) - 1 :]}


def resolve(items: list[Json], referred: set[StoredItems]) -> list[Json]:
    """With each reference replaced by its item, which may be referred to once."""
    known = {str(item["id"]): item for each in referred for item in each.read()}
    resolved = [known.pop(str(item.get("id")), None) if _is_reference(item) else item for item in items]
    if None in resolved:
        raise InvalidRequest(f"input.{resolved.index(None)}", "refers to an item that is not stored, or to one twice")
    return [item for item in resolved if item is not None]


def with_ids(items: list[Json], key: str) -> list[Json]:
    """In the full form, in which they are listed."""

    def complete(index: int, item: Json) -> Json:
        item = item | {"type": item.get("type") or "message", "id": item.get("id") or f"item_{key}_{index}"}
        if item["type"] == "message" and isinstance(text := item["content"], str):
            part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
            item["content"] = [part | {"text": text}]
        return {"status": "completed"} | item

    return [complete(*each) for each in enumerate(items)]


def follow(response: StoredResponse, after: int) -> Response:
    async def events() -> AsyncIterator[bytes]:
        sent = after + 1
        while sent < len(response.events) or not response.output:
            if sent < len(response.events):
                yield response.events[sent]
                sent += 1
                await asyncio.sleep(0)
            else:
                response.changed.clear()
                await response.changed.wait()

    return StreamingResponse(events(), headers=framing.STREAM_HEADERS)


class ReplayQuery(Schema):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


class PageQuery(Schema):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


async def retrieve(request: Request) -> Response:
    response, query = _find(request), ReplayQuery.parse(dict(request.query_params))
    return follow(response, query.starting_after) if query.stream else _describe(response)


async def delete(request: Request) -> Response:
    store_of(request).remove(response := _find(request))
    return framing.json_response({"id": response.id, "object": "response.deleted", "deleted": True})


async def cancel(request: Request) -> Response:
    if not (response := _find(request)).cancel:
        raise InvalidRequest(None, "Only a response that was made with background: true can be cancelled")
    response.cancel()
    while not response.output:
        response.changed.clear()
        await response.changed.wait()
    return _describe(response)


async def list_input(request: Request) -> Response:
    response, query = _find(request), PageQuery.parse(dict(request.query_params))

    def render() -> Response:
        items = [item for each in response.inputs for item in each.read()][:: 1 if query.order == "asc" else -1]
        ids = [item["id"] for item in items]
        if query.after and query.after not in ids:
            raise InvalidRequest("after", "is not the id of one of this response's input items")
        start = len(ids) - ids[::-1].index(query.after) if query.after else 0
        page, listed = items[start : start + query.limit], ids[start : start + query.limit] or [None]
        more = {"first_id": listed[0], "last_id": listed[-1], "has_more": start + query.limit < len(items)}
        return framing.json_response({"object": "list", "data": page, **more})

    return await asyncio.to_thread(render)


def _find(request: Request) -> StoredResponse:
    if not (response := store_of(request).find(response_id := request.path_params["id"])):
        raise RouteNotFound(f"Response with id {shorten(response_id)!r} not found")
    return response


def _describe(response: StoredResponse) -> Response:
    return Response(response.describe(), headers=framing.JSON_HEADERS)


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or ("id" in item and not item.get("type") and "role" not in item)


_route = partial(Operation, OPENAI)
ROUTES = [
    _route(
        "GET", "/v1/responses/{id}", retrieve, "Get a response", query=ReplayQuery, reply=ResponseObject, event=Json
    ),
    _route("DELETE", "/v1/responses/{id}", delete, "Forget a response", reply=Json),
    _route("POST", "/v1/responses/{id}/cancel", cancel, "Cancel a background response", reply=ResponseObject),
    _route("GET", "/v1/responses/{id}/input_items", list_input, "List a response's input", query=PageQuery, reply=Json),
]
