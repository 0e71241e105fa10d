"""`POST /v1/responses`, and the count of its prompt."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from frontend.api.answering import AnswerResponse, Json
from frontend.api.openai.errors import OPENAI
from frontend.api.responses import stored
from frontend.api.responses.items import to_conversation
from frontend.api.responses.replies import ResponseObject, ResponseWriter
from frontend.api.responses.schema import ResponseRequest
from frontend.api.responses.store import StoredItems, StoredResponse
from frontend.api.responses.tools import ToolBox
from frontend.api.typed_request import GENERATORS, ApiCall, typed_route
from frontend.background_tasks import BackgroundTasks
from frontend.failures import ClientLeft, Failure, Unprocessable
from frontend.http import framing
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent
from protocol.chat.pipeline import Chat
from protocol.errors import InvalidRequest
from protocol.wire.generation import OVERFLOW

_SHARE_FOR_THE_ANSWER = 8  # once items must be dropped, up to this part of the context is left free

_background = BackgroundTasks()


class _Asked(NamedTuple):
    body: ResponseRequest
    chat: Chat
    tools: ToolBox
    history: tuple[StoredItems, ...]
    items: list[Json]


async def create_response(call: ApiCall) -> Response:
    body, chat, tools, history, items = await _read(call)
    key = secrets.token_hex(16)
    own = await call.work(lambda: StoredItems(stored.with_ids(items, key))) if body.store else None
    try:
        if body.truncation == "auto":
            await _drop_oldest(call, chat)
        job, plan = await call.submit_chat(chat, waits_indefinitely=body.background)
    except InvalidRequest as error:
        if error.code != OVERFLOW or not body.stream:
            raise
        # Codex compacts its history only if it reads the code in a stream.
        events = ResponseWriter(Job({}, []), None, key, call.model_name, body, tools).write_failure(
            Unprocessable(error)
        )
        return Response(b"".join(events), headers=framing.STREAM_HEADERS)

    writer = ResponseWriter(job, plan, key, call.model_name, body, tools)
    if own:
        writer.kept = store, kept = (
            stored.store_of(call.request),
            StoredResponse(f"resp_{key}", (*history, own), writer.whole),
        )
        kept.cancel = partial(job.end, ClientLeft()) if body.background else None
        store.add(kept)
    if not body.background:
        return _RecordedResponse(writer, body.stream)
    list(writer.begin())
    _background.start(_run_unattended(_RecordedResponse(writer, is_streamed=True), call.request.scope["app"]))
    return stored.follow(kept, -1) if body.stream else Response(writer.whole(), headers=framing.JSON_HEADERS)


async def count_input(call: ApiCall) -> Response:
    _, ids = await call.encode_chat((await _read(call)).chat.conversation, is_only_counted=True)
    return framing.json_response({"object": "response.input_tokens", "input_tokens": len(ids)})


async def _read(call: ApiCall) -> _Asked:
    info, store, tools = call.generator.info, stored.store_of(call.request), ToolBox()
    body = await call.work(lambda: ResponseRequest.read(call.fields, info))
    if body.background and not body.store:
        raise InvalidRequest("background", "needs store to be true")
    history = stored.find_history(store, body.previous_response_id)
    referred = stored.find_referred(store, body.input)

    def read() -> _Asked:
        items = stored.resolve(body.input, referred)
        earlier = (("previous_response_id", item) for each in history for item in each.read())
        conversation = to_conversation(
            body, [*earlier, *((f"input.{at}", each) for at, each in enumerate(items))], tools
        )
        return _Asked(body, Chat(conversation, body, info), tools, history, items)

    return await call.work(read, more_bytes=sum(len(each.packed) for each in (*history, *referred)))


async def _drop_oldest(call: ApiCall, chat: Chat) -> None:
    """As few messages as will do. The instructions and the last message stay."""
    conversation, messages, limit = chat.conversation, chat.conversation.messages, call.generator.info.max_input_tokens
    leading = list(takewhile(lambda message: message.role in ("system", "developer"), messages[:-1]))

    async def fits(start: int, tokens: int) -> bool:
        conversation.messages = leading + messages[start:]
        try:
            return len((await call.encode_chat(conversation))[1]) <= tokens
        except InvalidRequest as error:
            if error.code != OVERFLOW:
                raise
            return False

    if await fits(len(leading), limit):
        return
    starts = [at for at in range(len(leading), len(messages)) if messages[at].role != "tool"] or [len(leading)]
    low, high, room = 0, len(starts) - 1, limit - min(chat.options.max_tokens, limit // _SHARE_FOR_THE_ANSWER)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(starts[middle], room) else (middle + 1, high)
    conversation.messages = leading + messages[starts[low] :]


class _RecordedResponse(AnswerResponse):
    """Events are written even if they are not sent: they can be asked for later, and they set the status."""

    writer: ResponseWriter

    def render_event(self, event: AnswerEvent) -> Iterable[bytes]:
        return (each if self.is_streamed else b"" for each in self.writer.write(event))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            list(self.writer.write_failure(self.writer.job.failure or ClientLeft()))  # if it has not ended


async def _run_unattended(response: _RecordedResponse, app: Any) -> None:
    """For a client that reads everything and never leaves."""

    async def receive() -> Message:
        return await asyncio.Future[Message]()

    async def send(message: Message) -> None:
        pass

    with contextlib.suppress(Failure):
        await response({"type": "http", "app": app}, receive, send)


_route = partial(typed_route, OPENAI)
ROUTES = [
    _route("/v1/responses", create_response, GENERATORS, "Make a response", ResponseRequest, ResponseObject, Json),
    _route("/v1/responses/input_tokens", count_input, GENERATORS, "Count a prompt", ResponseRequest, Json),
    *stored.ROUTES,
]
