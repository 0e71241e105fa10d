"""Answer events as a response, and as the events of its stream. A stored response keeps them all."""

import time
from collections.abc import Iterator
from typing import Literal

from pydantic import ConfigDict

from frontend.api.answering import AnswerWriter, Json, Passage, seal
from frontend.api.responses.schema import ResponseRequest
from frontend.api.responses.store import ResponseStore, StoredResponse
from frontend.api.responses.tools import ToolBox
from frontend.failures import ClientLeft, Failure, ServiceUnavailable, Unprocessable
from frontend.http import framing
from frontend.http.framing import ReplySchema
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent, AnswerPlan, Close, Delta, End, Open, Start
from protocol.chat.openai import render_logprob
from protocol.json.writer import WrittenArray
from protocol.wire.generation import TokenEvent

# By the type of an item: how its id begins, and what the events about its text are called.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class ResponseObject(ReplySchema):
    """It also repeats the settings of its request."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    model: str
    output: list[Json]
    usage: Json | None


class ResponseWriter(AnswerWriter):
    def __init__(
        self, job: Job, plan: AnswerPlan | None, key: str, model: str, body: ResponseRequest, tools: ToolBox
    ) -> None:
        """`key` is the part of its id that the ids of its items repeat."""
        super().__init__(job, plan, key)
        self.kept: tuple[ResponseStore, StoredResponse] | None = None
        self._key, self._body, self._tools = key, body, tools
        self.id = f"resp_{key}"
        self._fixed = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._fixed |= body.echo() | {"tools": tools.echo}
        self._state: Json = {"status": "queued", "completed_at": None, "error": None, "incomplete_details": None}
        self._sent = 0
        self._unsent_logprobs: list[Json] = []
        self._logprobs: dict[int, WrittenArray] = {}  # by item

    @property
    def is_running(self) -> bool:
        return self._state["status"] in ("queued", "in_progress")

    def read(self, token: TokenEvent) -> Iterator[AnswerEvent]:
        if self._body.alternatives is not None:
            self._unsent_logprobs.append(render_logprob(token.piece, token.logprob, (each[1:] for each in token.top)))
        return super().read(token)

    def begin(self) -> Iterator[bytes]:
        if not self._sent:
            self._state["status"] = "queued" if self._body.background else "in_progress"
            yield self._report("created")
            if self._body.background:
                yield self._report("queued")

    def write(self, event: AnswerEvent) -> Iterator[bytes]:
        if not self.is_running:
            return
        index = len(self.passages) - 1
        match event:
            case Start():
                yield from self.write_sign_of_life()
            case Open():
                yield from self._open(index)
            case Delta(_, text) if text:
                yield from self._add(index, text)
            case Close():
                yield from self._close(index)
            case End("length"):
                yield self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
            case End():
                yield self._end("completed", completed_at=int(time.time()))

    def write_sign_of_life(self) -> Iterator[bytes]:
        """An event, since Codex does not count comments."""
        if self.is_running:
            yield from self.begin()
            self._state["status"] = "in_progress"
            yield self._report("in_progress")

    def write_failure(self, failure: Failure) -> Iterator[bytes]:
        if self.is_running:
            yield from self.begin()
            if isinstance(failure, ClientLeft):
                yield self._end("cancelled")
            else:
                yield self._end("failed", error={"code": _code_of(failure), "message": failure.message})

    def whole(self) -> bytes:
        return b"".join(framing.dump_in_parts(self._response()))

    def _open(self, index: int) -> Iterator[bytes]:
        item = self._item(index) | {"status": "in_progress"}
        parts = item.get("content", [])
        yield self._event("output_item.added", output_index=index, item=item | ({"content": []} if parts else {}))
        for part in parts:
            yield self._event("content_part.added", **self._place(index), part=part)

    def _add(self, index: int, text: str) -> Iterator[bytes]:
        kind, logprobs, self._unsent_logprobs = self._type(index), self._unsent_logprobs, []
        more = {"logprobs": logprobs} if kind == "message" else {}
        for entry in more.get("logprobs", ()):
            self._logprobs.setdefault(index, framing.written_array()).append(entry)
        if kind != "custom_tool_call":  # its text is known only once the JSON around it is
            yield self._event(f"{_ITEMS[kind][1]}.delta", **self._place(index), delta=text, **more)

    def _close(self, index: int) -> Iterator[bytes]:
        item, place = self._item(index), self._place(index)
        name = _ITEMS[item["type"]][1]
        if item["type"] == "function_call":
            yield self._event(f"{name}.done", **place, name=item["name"], arguments=item["arguments"])
        elif item["type"] == "custom_tool_call":
            yield self._event(f"{name}.delta", **place, delta=item["input"])
            yield self._event(f"{name}.done", **place, input=item["input"])
        else:
            (part,) = item["content"]
            yield self._event(
                f"{name}.done", **place, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=index, item=_in_parts(item))

    def _end(self, status: str, **details: object) -> bytes:
        self._state |= {"status": status, **details}
        event = self._report("incomplete" if status == "cancelled" else status)
        if self.kept:
            output = [self._item(index, has_logprobs=False) for index in range(len(self.passages))]
            self.kept[0].finish(self.kept[1], self.whole(), output)
        return event

    def _type(self, index: int) -> str:
        block = self.passages[index].block
        if block.kind != "call":
            return "reasoning" if block.kind == "thought" else "message"
        return "custom_tool_call" if self._tools.offered[block.name].tool.type == "custom" else "function_call"

    def _id(self, index: int) -> str:
        return f"{_ITEMS[self._type(index)][0]}_{self._key}_{index}"

    def _place(self, index: int) -> Json:
        in_part = {} if self.passages[index].block.kind == "call" else {"content_index": 0}
        return {"item_id": self._id(index), "output_index": index, **in_part}

    def _item(self, index: int, has_logprobs: bool = True) -> Json:
        passage, kind = self.passages[index], self._type(index)
        item: Json = {"id": self._id(index), "type": kind, "status": self._status(passage)}
        if kind == "reasoning":
            sealed = (
                {"encrypted_content": seal(passage.text)} if "reasoning.encrypted_content" in self._body.include else {}
            )
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": passage.text}], **sealed}
        if kind == "message":
            logprobs: object = self._logprobs.get(index, []) if has_logprobs else []
            part = {"type": "output_text", "text": passage.text, "annotations": [], "logprobs": logprobs}
            return item | {"role": "assistant", "content": [part]}
        namespace, tool = self._tools.offered[passage.block.name]
        item |= {"call_id": f"call_{passage.block.id}", "name": tool.name} | (
            {"namespace": namespace} if namespace else {}
        )
        if kind == "function_call":
            return item | {"arguments": passage.text}
        return item | {"input": str(passage.arguments.get("input", ""))}

    def _status(self, passage: Passage) -> str:
        is_cut_text = passage is self.passages[-1] and passage.block.kind != "call" and self.finish_reason == "length"
        if passage.is_whole and not is_cut_text:
            return "completed"
        return "in_progress" if self.is_running and not self.finish_reason else "incomplete"

    def _response(self, has_output: bool = True) -> Json:
        job, output = self.job, (_in_parts(self._item(index)) for index in range(len(self.passages) * has_output))
        usage = {
            "input_tokens": job.input_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self.reader.thought_tokens},
            "total_tokens": job.input_tokens + self.generated,
        }
        return self._fixed | self._state | {"output": output, "usage": None if self.is_running else usage}

    def _report(self, kind: str) -> bytes:
        return self._event(kind, response=self._response(has_output=not self.is_running))

    def _event(self, kind: str, **fields: object) -> bytes:
        value = {"type": f"response.{kind}", "sequence_number": self._sent, **fields}
        data = framing.event(value) if kind.endswith(".delta") else b"".join(framing.event_in_parts(value))
        event, self._sent = b"event: response.%s\n%s" % (kind.encode(), data), self._sent + 1
        if self.kept:
            self.kept[0].add_event(self.kept[1], event)
        return event


def _in_parts(item: Json) -> Json:
    """So that logprobs, which are already written, can stand in it."""
    return item | {"content": iter(item["content"])} if "content" in item else item


def _code_of(failure: Failure) -> str:
    """Codex decides by it whether to try again."""
    if isinstance(failure, Unprocessable) and failure.code:
        return failure.code
    if isinstance(failure, ServiceUnavailable):
        return "server_is_overloaded"
    return "invalid_prompt" if failure.status == 400 else "server_error"
