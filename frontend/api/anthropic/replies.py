"""Answer events as a message, or as the events of its stream."""

import hashlib
from collections.abc import Iterator
from typing import Literal

from frontend.api.answering import AnswerWriter, Json, Passage, seal
from frontend.api.anthropic.errors import render_error
from frontend.api.anthropic.schema import MessagesOptions
from frontend.failures import Failure
from frontend.http import framing
from frontend.http.framing import ReplySchema
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent, AnswerPlan, Block, Close, Delta, End, Open, Start
from protocol.wire.generation import TokenEvent

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class OutputMessage(ReplySchema):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    stop_reason: Literal["end_turn", "tool_use", "max_tokens", "stop_sequence", "model_context_window_exceeded"]
    stop_sequence: str | None
    usage: Json


class MessageWriter(AnswerWriter):
    def __init__(self, job: Job, plan: AnswerPlan, model: str, options: MessagesOptions, omits_thought: bool) -> None:
        # A client may give every turn the same request id.
        digest = hashlib.sha256(f"{job.properties['requestId']} {job.input_tokens}".encode()).hexdigest()
        super().__init__(job, plan, digest)
        self.id = f"msg_{digest[:24]}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._options, self._omits_thought = options, omits_thought
        self._generated_text: list[str] = []  # with any stop string
        self._has_begun = False

    def read(self, token: TokenEvent) -> Iterator[AnswerEvent]:
        self._generated_text.append(token.piece)
        return super().read(token)

    def write(self, event: AnswerEvent) -> Iterator[bytes]:
        index = len(self.passages) - 1
        match event:
            case Start():
                yield from self._begin()
            case Open(block):
                empty = self._block(Passage(block)) | ({"signature": ""} if block.kind == "thought" else {})
                yield _event("content_block_start", index=index, content_block=empty)
            case Delta(block, text) if text and not (block.kind == "thought" and self._omits_thought):
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=index, delta={"type": kind, key: text})
            case Close(block):
                if block.kind == "thought":
                    delta = {"type": "signature_delta", "signature": self._block(self.passages[-1])["signature"]}
                    yield _event("content_block_delta", index=index, delta=delta)
                yield _event("content_block_stop", index=index)
            case End():
                if not self.passages:
                    yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
                    yield _event("content_block_stop", index=0)
                yield _event("message_delta", delta=self._ending(), usage=self._usage())
                yield _event("message_stop")

    def write_sign_of_life(self) -> Iterator[bytes]:
        yield from self._begin()
        yield _event("ping")

    def write_failure(self, failure: Failure) -> Iterator[bytes]:
        yield framing.named_event(render_error(failure)[1])

    def whole(self) -> bytes:
        passages = [each for each in self.passages if each.is_whole] or [Passage(Block("text"))]
        content = list(map(self._block, passages))
        return framing.dump(self._head | {"content": content, **self._ending(), "usage": self._usage()})

    def _begin(self) -> Iterator[bytes]:
        if not self._has_begun:
            self._has_begun = True
            rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield _event("message_start", message=self._head | rest | {"usage": self._usage()})

    def _block(self, passage: Passage) -> Json:
        block, text = passage.block, passage.text
        if block.kind == "call":
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": passage.arguments}
        if block.kind == "text":
            return {"type": "text", "text": text}
        shown, sealed = ("", text) if self._omits_thought else (text, "")
        return {"type": "thinking", "thinking": shown, "signature": seal(sealed)}

    def _ending(self) -> Json:
        text, stop = "".join(self._generated_text), None
        if self.finish_reason == "stop_sequence":
            found = (each for each in self._options.stop if each in text)
            stop = min(found, key=lambda each: text.index(each) + len(each), default=None)
        if self.finish_reason == "length":
            reason = "max_tokens" if self.generated >= self._options.max_tokens else "model_context_window_exceeded"
        elif any(each.block.kind == "call" and each.is_whole for each in self.passages) and not stop:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.job.input_tokens - self.job.cached_tokens,
            "cache_read_input_tokens": self.job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated,
            "output_tokens_details": {"thinking_tokens": self.reader.thought_tokens},
        }


def _event(kind: str, **fields: object) -> bytes:
    return framing.named_event({"type": kind, **fields})
