"""`/v1/completions` and `/v1/chat/completions`."""

from functools import partial

from starlette.responses import Response

from frontend.bodies import work_on_body
from frontend.dialects.openai import models, shapes
from frontend.dialects.openai.replies import ChatResponse, CompletionResponse
from frontend.dialects.openai.schema import Chat, Completion
from frontend.dialects.openai.wire import OPENAI
from frontend.dialects.typed_call import Call, typed_endpoint
from frontend.handshake import TextModel
from frontend.operation import Operation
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
    *models.ROUTES,
]
