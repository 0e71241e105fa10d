"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import secrets
from functools import partial

from starlette.responses import Response

from frontend.api.openai import models, shapes
from frontend.api.openai.errors import OPENAI
from frontend.api.openai.replies import ChatResponse, CompletionResponse
from frontend.api.openai.schema import Completion, OpenAiChat
from frontend.api.typed_request import ApiCall, typed_endpoint
from frontend.http.bodies import work_on_body
from frontend.http.operation import Operation
from frontend.jobs.job import Job
from protocol.chat.conversation import Conversation
from protocol.chat.pipeline import Chat


async def complete(call: ApiCall) -> Response:
    info, tokenizers = call.generator.info, call.generator.tokenizers
    body = await work_on_body(call.request, lambda: Completion.read(call.fields, info))
    grammar = await work_on_body(call.request, body.to_grammar)
    if grammar:
        grammar.checked(body.sequences, len(body.prompt))
    group = secrets.randbits(63) if len(body.prompt) > 1 else 0

    def prepare(ids: list[int]) -> tuple[Job, list[int]]:
        typed = body.to_request("prompt", ids, grammar, info)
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


async def answer_chat(call: ApiCall) -> Response:
    info, fields = call.generator.info, call.fields
    options = await work_on_body(call.request, lambda: OpenAiChat.read(fields, info))
    chat = await work_on_body(call.request, lambda: Chat(Conversation.read(fields), options, info))
    return ChatResponse([await call.submit_chat(chat)], options, call.model_name, chat.tool_use)


ROUTES = [
    Operation(
        *(OPENAI, "POST", "/v1/completions", typed_endpoint(complete, ["generator"]), "Complete a prompt"),
        body=Completion,
        reply=shapes.CompletionReply,
        event=shapes.CompletionReply,
    ),
    Operation(
        *(OPENAI, "POST", "/v1/chat/completions", typed_endpoint(answer_chat, ["generator"], True), "Answer a chat"),
        body=shapes.ChatCompletion,
        reply=shapes.ChatReply,
        event=shapes.ChatReply,
    ),
    *models.ROUTES,
]
