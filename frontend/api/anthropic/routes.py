"""`/v1/messages`, and the count of its prompt."""

from functools import partial

from starlette.responses import Response

from frontend.api.answering import AnswerResponse, Json
from frontend.api.anthropic.errors import ANTHROPIC
from frontend.api.anthropic.replies import MessageWriter, OutputMessage
from frontend.api.anthropic.schema import MessagesOptions, MessagesPrompt, MessagesRequest
from frontend.api.typed_request import GENERATORS, ApiCall, typed_route
from frontend.http.framing import json_response
from protocol.chat.pipeline import Chat
from protocol.errors import InvalidRequest


async def create_message(call: ApiCall) -> Response:
    if call.fields.get("max_tokens") is None:
        raise InvalidRequest("max_tokens", "is required")
    body, options, chat = await call.work(partial(_read, call))
    job, plan = await call.submit_chat(chat)
    writer = MessageWriter(job, plan, call.model_name, options, body.thinking.display == "omitted")
    return AnswerResponse(writer, options.stream)


async def count_tokens(call: ApiCall) -> Response:
    *_, chat = await call.work(partial(_read, call))
    _, ids = await call.encode_chat(chat.conversation, is_only_counted=True)
    return json_response({"input_tokens": len(ids)})


def _read(call: ApiCall) -> tuple[MessagesPrompt, MessagesOptions, Chat]:
    info = call.generator.info
    body, options = MessagesPrompt.parse(call.fields), MessagesOptions.read(call.fields, info)
    return body, options, Chat(body.to_conversation(), options, info)


_route = partial(typed_route, ANTHROPIC)
ROUTES = [
    _route("/v1/messages", create_message, GENERATORS, "Answer a chat", MessagesRequest, OutputMessage, Json),
    _route("/v1/messages/count_tokens", count_tokens, GENERATORS, "Count a prompt", MessagesPrompt, dict[str, int]),
]
