"""Answer events as Ollama's lines. A whole reply is one such line, with all that was said."""

import datetime
import time
from collections.abc import Iterator
from typing import ClassVar

from frontend.api.answering import AnswerWriter, Json, Passage
from frontend.api.typed_request import ApiCall
from frontend.failures import Failure
from frontend.http import framing
from frontend.http.framing import ReplySchema
from frontend.http.job_response import Rendered
from frontend.http.state import record_of
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent, AnswerPlan, Block, Close, Delta, End
from protocol.chat.openai import render_logprob
from protocol.wire.generation import TokenEvent

LINE_HEADERS = framing.STREAM_HEADERS | {"content-type": "application/x-ndjson"}


class OllamaLine(ReplySchema):
    """A chat's has `message`, and a prompt's `response` and `thinking`. Only the last has the counts."""

    model: str
    created_at: str
    message: Json | None = None
    response: str | None = None
    thinking: str | None = None
    logprobs: list[Json] | None = None
    done: bool
    done_reason: str | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


class LineWriter(AnswerWriter):
    stream_headers: ClassVar = LINE_HEADERS

    def __init__(self, call: ApiCall, job: Job, plan: AnswerPlan | None, is_chat: bool, has_logprobs: bool) -> None:
        super().__init__(job, plan, f"{job.properties['requestId']} {job.input_tokens}")
        self._model, self._arrived_at = name_asked(call), record_of(call.request).began_at
        self._is_chat = is_chat
        self._logprobs = framing.written_array() if has_logprobs else None  # that are not yet sent

    def read(self, token: TokenEvent) -> Iterator[AnswerEvent]:
        if self._logprobs is not None:
            self._logprobs.append(render_logprob(token.piece, token.logprob, (other[1:] for other in token.top)))
        return super().read(token)

    def write(self, event: AnswerEvent) -> Iterator[bytes]:
        match event:
            case Delta(Block("text"), text) if text:
                yield from self._line(text)
            case Delta(Block("thought"), text):
                yield from self._line("", text)
            case Close(Block("call"), True):
                yield from self._line("", calls=self.passages[-1:])
            case End():
                yield from self._line("", ending=self._ending())

    def write_sign_of_life(self) -> Iterator[bytes]:
        return self._line("")

    def write_failure(self, failure: Failure) -> Iterator[bytes]:
        yield framing.dump({"error": failure.message}) + b"\n"

    def whole(self) -> Rendered:
        calls = [each for each in self.passages if each.block.kind == "call" and each.is_whole]
        return self._line(self.text_of("text"), self.text_of("thought"), calls, self._ending())

    def _line(
        self, text: str, thought: str = "", calls: list[Passage] | None = None, ending: Json | None = None
    ) -> Iterator[bytes]:
        extras: Json = {"thinking": thought} if thought else {}
        if calls:
            extras["tool_calls"] = list(map(_render_call, calls))
        line = render_line(self._model, self._is_chat, text, extras) | (ending or {})
        if self._logprobs is None:
            yield framing.dump(line) + b"\n"
            return
        logprobs, self._logprobs = self._logprobs, framing.written_array()
        yield from framing.dump_in_parts(line | {"logprobs": logprobs})
        yield b"\n"

    def _ending(self) -> Json:
        job, now = self.job, time.monotonic()
        started, first = job.started_at or now, job.first_token_at or now
        return {
            "done": True,
            "done_reason": "length" if self.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(now - self._arrived_at),
            "load_duration": 0,
            "prompt_eval_count": job.input_tokens,
            "prompt_eval_duration": nanoseconds(first - started),
            "eval_count": self.generated,
            "eval_duration": nanoseconds(now - first),
        }


def render_line(model: str, is_chat: bool, text: str, extras: Json) -> Json:
    said = {"message": {"role": "assistant", "content": text, **extras}} if is_chat else {"response": text, **extras}
    return {"model": model, "created_at": render_time(time.time()), **said, "done": False}


def name_asked(call: ApiCall) -> str:
    """Clients compare it with the one that they sent."""
    return call.name_asked or call.model_name


def render_time(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


def _render_call(call: Passage) -> Json:
    function = {"index": call.block.number, "name": call.block.name, "arguments": call.arguments}
    return {"id": f"call_{call.block.id}", "function": function}
