"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import secrets
from functools import partial

from starlette.responses import Response

from frontend.bodies import work_on_body
from frontend.dialects.openai import models, shapes
from frontend.dialects.openai.replies import ChatResponse, CompletionResponse
from frontend.dialects.openai.schema import Chat, Completion
from frontend.dialects.openai.wire import OPENAI
from frontend.dialects.typed_call import Call, typed_endpoint
from frontend.handshake import TextModel
from frontend.job import Job
from frontend.operation import Operation
from protocol.model_info import ModelInfo
from protocol.text.chat import Conversation
from protocol.text.tokenizer import Tokenizer
from protocol.text.tools import ToolUse


async def complete(call: Call) -> Response:
    info, tokenizers = call.generator.info, call.generator.tokenizers
    body = await work_on_body(call.request, lambda: Completion.read(call.fields, info))
    grammar = await work_on_body(call.request, body.to_grammar)
    if grammar:
        grammar.checked(body.sequences, len(body.prompt))
    group = secrets.randbits(63) if len(body.prompt) > 1 else 0

    def prepare(ids: list[int]) -> tuple[Job, list[int]]:
        typed = body.to_generation_request("prompt", ids, grammar, info)
        return call.make_job(typed.model_copy(update={"group": group})), typed.prompt_ids

    jobs, echoes, echoed = [], [], 0
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            info.check_text("prompt", prompt)
            ids = await tokenizers.encode_async(prompt, body.add_special_tokens)
        job, kept_ids = await work_on_body(call.request, partial(prepare, ids))
        if body.echo:
            info.check_listed("echo", body.sequences, echoed := echoed + len(kept_ids), body.alternatives or 0)
            if ids is prompt or kept_ids != ids:
                prompt = await tokenizers.decode_async(kept_ids)
        jobs.append(job)
        echoes.append(prompt if body.echo else "")
        if group:
            await asyncio.sleep(0)  # a small body is worked on in place, here once for each prompt
    return CompletionResponse(call.submit(jobs), body, call.model_name, echoes)


async def chat(call: Call) -> Response:
    info = call.generator.info
    body = await work_on_body(call.request, lambda: Chat.read(call.fields, info))
    conversation = await work_on_body(call.request, lambda: Conversation.read(call.fields))
    ids = await encode_conversation(call.generator, conversation, body.add_special_tokens)

    def prepare() -> tuple[Job, ToolUse | None]:
        grammar = body.to_grammar()
        if tool_use := conversation.plan(info.chat_template.tool_format, grammar):
            grammar, body.skip_special_tokens = tool_use.grammar, False  # some formats mark calls with special tokens
        typed = body.to_generation_request("messages", ids, grammar, info)
        return call.make_job(typed.model_copy(update={"images": conversation.images})), tool_use

    job, tool_use = await work_on_body(call.request, prepare)
    return ChatResponse(call.submit([job]), body, call.model_name, tool_use)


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
