"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from frontend.bodies import work_on_body
from frontend.dialects.framing import json_response
from frontend.dialects.openai import shapes
from frontend.dialects.openai.replies import ChatResponse, CompletionResponse
from frontend.dialects.openai.schema import Chat, Completion
from frontend.dialects.openai.wire import OPENAI
from frontend.dialects.typed_call import Call, typed_endpoint
from frontend.handshake import TextModel
from frontend.operation import Operation
from frontend.site import site_of
from protocol.model_info import ModelInfo
from protocol.text.chat import Conversation
from protocol.text.tokenizer import Tokenizer


async def complete(call: Call) -> Response:
    info, tokenizers = call.generator.info, call.generator.tokenizers
    requests, echoes = [], []
    body = await work_on_body(call.request, lambda: Completion.read(call.fields, info))
    grammar = await work_on_body(call.request, body.to_grammar)
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            info.check_text("prompt", prompt)
            ids = await tokenizers.encode_async(prompt, body.add_special_tokens)
        typed = await work_on_body(call.request, partial(body.to_generation_request, "prompt", ids, grammar, info))
        if body.echo and (ids is prompt or typed.prompt_ids != ids):
            prompt = await tokenizers.decode_async(typed.prompt_ids)
        requests.append(typed)
        echoes.append(prompt if body.echo else "")
    return CompletionResponse(call.submit(requests), body, call.model_name, echoes)


async def chat(call: Call) -> Response:
    info = call.generator.info
    body = await work_on_body(call.request, lambda: Chat.read(call.fields, info))
    conversation = await work_on_body(call.request, lambda: Conversation.read(call.fields))
    ids = await encode_conversation(call.generator, conversation, body.add_special_tokens)
    grammar = await work_on_body(call.request, body.to_grammar)
    tool_use = await work_on_body(call.request, lambda: conversation.plan(info.chat_template.tool_format, grammar))
    if tool_use:
        grammar, body.skip_special_tokens = tool_use.grammar, False  # some formats mark calls with special tokens
    typed = body.to_generation_request("messages", ids, grammar, info).model_copy(
        update={"images": conversation.images}
    )
    return ChatResponse(call.submit([typed]), body, call.model_name, tool_use)


async def encode_conversation(text: TextModel, conversation: Conversation, add_special_tokens: bool) -> list[int]:
    return await text.tokenizers.run(None, partial(_encode_conversation, text.info, conversation, add_special_tokens))


def _encode_conversation(
    info: ModelInfo, conversation: Conversation, add_special_tokens: bool, tokenizer: Tokenizer
) -> list[int]:
    prompt = info.render_chat(conversation)
    info.check_text("messages", prompt)
    return tokenizer.encode(prompt, add_special_tokens)


async def list_models(request: Request) -> Response:
    """Generators first, since load generators take the first entry."""
    models = {
        model.aliases[0]: {
            "id": model.aliases[0],
            "object": "model",
            "created": model.created,
            "owned_by": "rollserve",
            "root": (model.config and model.config.options.model_id) or model.name,
            "parent": None,
            "max_model_len": typed.info.max_model_len if (typed := model.text or model.encoder) else None,
        }
        for model in sorted(site_of(request).registry, key=lambda model: bool(model.encoder))
    }
    adapters = {
        adapter.name: models[model.aliases[0]] | {"id": adapter.name, "root": adapter.name, "parent": model.aliases[0]}
        for model in site_of(request).registry
        for adapter in model.adapters
        if adapter.name not in models
    }
    return json_response({"object": "list", "data": [*models.values(), *adapters.values()]})


ROUTES = [
    Operation(
        *(OPENAI, "POST", "/v1/completions", typed_endpoint(complete, ["generator"]), "Complete a prompt"),
        body=Completion,
        reply=shapes.CompletionReply,
        event=shapes.CompletionReply,
    ),
    Operation(
        *(OPENAI, "POST", "/v1/chat/completions", typed_endpoint(chat, ["generator"], True), "Answer a conversation"),
        body=shapes.ChatCompletion,
        reply=shapes.ChatReply,
        event=shapes.ChatReply,
    ),
    Operation(OPENAI, "GET", "/v1/models", list_models, "List the models", reply=shapes.ModelList),
]
