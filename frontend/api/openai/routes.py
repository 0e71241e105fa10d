"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import secrets
from functools import partial

from starlette.responses import Response

from frontend.api.openai import models
from frontend.api.openai.errors import OPENAI
from frontend.api.openai.replies import ChatResponse, CompletionResponse
from frontend.api.openai.schema import Completion, OpenAiChat
from frontend.api.openai.shapes import ChatCompletion, ChatReply, TextReply
from frontend.api.typed_request import CHAT_PATH, GENERATORS, ApiCall, typed_route
from frontend.jobs.job import Job
from protocol.chat.conversation import Conversation
from protocol.chat.infill import Infill
from protocol.chat.pipeline import Chat


async def complete(call: ApiCall) -> Response:
    info, tokenizers = call.generator.info, call.generator.tokenizers
    body = await call.work(lambda: Completion.read(call.fields, info))
    grammar = await call.work(body.to_grammar)
    if grammar:
        grammar.checked(body.sequences, len(body.prompt))
    group = secrets.randbits(63) if len(body.prompt) > 1 else 0

    def prepare(ids: list[int]) -> tuple[Job, list[int]]:
        typed = body.to_request("prompt", ids, grammar, info)
        return call.make_job(typed.model_copy(update={"group": group})), typed.prompt_ids

    jobs: list[Job] = []
    echoes, echoed = [], 0
    for prompt in body.prompt:
        ids = prompt
        if isinstance(prompt, str):
            field, text = ("suffix", Infill(prompt, body.suffix)) if body.suffix else ("prompt", prompt)
            ids, endings = await call.encode_text(field, text, body.add_special_tokens)
            if not jobs:
                body.stop_token_ids += endings
        job, kept_ids = await call.work(partial(prepare, ids))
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
    options = await call.work(lambda: OpenAiChat.read(fields, info))
    chat = await call.work(lambda: Chat(Conversation.read(fields), options, info))
    job, plan = await call.submit_chat(chat)
    return ChatResponse([job], options, call.model_name, plan)


ROUTES = [
    typed_route(OPENAI, "/v1/completions", complete, GENERATORS, "Complete a prompt", Completion, TextReply, TextReply),
    typed_route(OPENAI, CHAT_PATH, answer_chat, GENERATORS, "Answer a chat", ChatCompletion, ChatReply, ChatReply),
    *models.ROUTES,
]
