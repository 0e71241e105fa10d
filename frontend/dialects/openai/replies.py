"""Render token events as a completion or a chat completion. A whole reply is a stream's pieces, joined."""

import time
import uuid
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from frontend.dialects import framing
from frontend.dialects.openai import wire
from frontend.dialects.openai.schema import Generation, StreamOptions
from frontend.exchange import JobResponse
from frontend.failures import Failure
from frontend.job import Job
from protocol import RELEASE
from protocol.generation import TokenEvent, decode_events, mean_logprob
from protocol.text.tools import ToolUse


@dataclass
class _Choice:
    index: int
    echo: str  # the prompt's text, until it is sent
    events: list[TokenEvent] = field(default_factory=list)  # not yet sent
    offset: int = 0
    has_begun: bool = False
    finish_reason: str | None = None


class _GenerationResponse(JobResponse):
    id_prefix: ClassVar[str]
    kind: ClassVar[str]
    streamed_kind: ClassVar[str]

    def __init__(self, jobs: list[Job], body: Generation, model: str, echoes: list[str]) -> None:
        super().__init__(jobs)
        self.asked = body
        self._options = body.stream_options or StreamOptions()
        self._choices = [_Choice(index, echoes[index // body.sequences]) for index in range(len(jobs) * body.sequences)]
        self._begun = 0
        self._completion_tokens = 0
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.streamed_kind if body.stream else self.kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"rollserve-{RELEASE}",  # optional for OpenAI's client, but not for TGI's
        }

    @abstractmethod
    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def render_logprobs(self, choice: _Choice) -> dict[str, Any]: ...

    def head(self) -> tuple[int, dict[str, str]]:
        return 200, framing.STREAM_HEADERS if self.asked.stream else framing.JSON_HEADERS

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        choices = self._choices_of(job_index)
        rendered = b""
        for event in decode_events(chunk):
            if event.in_prompt:
                for choice in choices:
                    choice.events.append(event)
            else:
                self._add(choices[event.sequence], event)
                rendered += self._stream(choices[event.sequence]) if self.asked.stream else b""
        return rendered

    def render_end(self) -> bytes:
        if not self.asked.stream:
            best = [choice for job_index in range(len(self.jobs)) for choice in self._best_of(job_index)]
            choices = [self._take(choice) | {"index": index} for index, choice in enumerate(best)]
            return framing.dump(self._envelope | {"choices": choices, "usage": self._usage()})
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return (framing.event(usage) if self._options.include_usage else b"") + wire.DONE

    def render_late_failure(self, failure: Failure) -> bytes:
        return framing.event(wire.error_body(failure)) + wire.DONE

    def _choices_of(self, job_index: int) -> list[_Choice]:
        return self._choices[job_index * self.asked.sequences : (job_index + 1) * self.asked.sequences]

    def _best_of(self, job_index: int) -> list[_Choice]:
        choices = self._choices_of(job_index)
        if len(choices) > self.asked.n:
            choices.sort(key=lambda choice: -mean_logprob(choice.events))
        return choices[: self.asked.n]

    def _add(self, choice: _Choice, event: TokenEvent) -> None:
        if self.asked.max_tokens == 0:
            choice.finish_reason = "length"
        else:
            choice.events.append(event)
            choice.finish_reason = event.finish_reason and ("length" if event.finish_reason == "length" else "stop")
            self._completion_tokens += 1

    def _stream(self, choice: _Choice) -> bytes:
        """Choices must first appear in index order, or OpenAI's client cannot accumulate them."""
        rendered = self.render_event(choice) if choice.has_begun else b""
        while self._begun < len(self._choices) and self._has_token(waiting := self._choices[self._begun]):
            rendered += self.render_event(waiting)
            self._begun += 1
        return rendered

    @staticmethod
    def _has_token(choice: _Choice) -> bool:
        return bool(choice.finish_reason or (choice.events and not choice.events[-1].in_prompt))

    def render_event(self, choice: _Choice) -> bytes:
        chunk = self._envelope | {"choices": [self._take(choice)]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return framing.event(chunk)

    def _take(self, choice: _Choice) -> dict[str, Any]:
        text = self.render_text(
            choice, choice.echo + "".join(each.text for each in choice.events if not each.in_prompt)
        )
        logprobs = None if self.asked.alternatives is None else self.render_logprobs(choice)
        choice.echo, choice.events, choice.has_begun = "", [], True
        return {"index": choice.index, **text, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _usage(self) -> dict[str, int]:
        prompt_tokens = sum(job.input_tokens for job in self.jobs)  # the worker counts those of images
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
        }


class CompletionResponse(_GenerationResponse):
    id_prefix, kind, streamed_kind = "cmpl", "text_completion", "text_completion"

    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]:
        return {"text": text}

    def render_logprobs(self, choice: _Choice) -> dict[str, Any]:
        offsets = []
        for event in choice.events:
            offsets.append(choice.offset)
            choice.offset += len(event.piece)
        return {
            "tokens": [event.piece for event in choice.events],
            "token_logprobs": [event.logprob for event in choice.events],
            "top_logprobs": [_top_by_text(event) for event in choice.events],
            "text_offset": offsets,
        }


class ChatResponse(_GenerationResponse):
    id_prefix, kind, streamed_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, jobs: list[Job], body: Generation, model: str, tool_use: ToolUse | None) -> None:
        super().__init__(jobs, body, model, [""])
        self._tool_use = tool_use
        self._readers = [tool_use.reader(uuid.uuid4().hex) for _ in range(body.sequences)] if tool_use else []

    def render_event(self, choice: _Choice) -> bytes:
        if choice.has_begun or self.asked.alternatives is None:
            return super().render_event(choice)
        # OpenAI's client counts the logprobs of a choice's first chunk twice, so that chunk carries only the role.
        choice.has_begun = True
        return super().render_event(_Choice(choice.index, "")) + super().render_event(choice)

    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]:
        role = {} if choice.has_begun else {"role": "assistant"}
        said = {"content": text}
        if self._tool_use and (text or choice.finish_reason):
            reader = self._readers[choice.index]
            delta = reader.finish(text) if choice.finish_reason else reader.push(text)
            said = delta if self.asked.stream else reader.message()
            choice.finish_reason = self._tool_use.finish_reason(reader, choice.finish_reason)
        elif self._tool_use:
            said = {}
        return {"delta" if self.asked.stream else "message": role | said}

    def render_logprobs(self, choice: _Choice) -> dict[str, Any]:
        entries = [
            _entry(event.piece, event.logprob)
            | {"top_logprobs": [_entry(piece, value) for _, piece, value in event.top]}
            for event in choice.events
        ]
        return {"content": entries}


def _top_by_text(event: TokenEvent) -> dict[str, float] | None:
    if event.logprob is None:
        return None
    top: dict[str, float] = {}
    # Best first, so of two tokens with one text the likelier stays.
    for _, piece, logprob in (*event.top, (event.id, event.piece, event.logprob)):
        top.setdefault(piece, logprob)
    return top


def _entry(piece: str, logprob: float | None) -> dict[str, Any]:
    return {"token": piece, "logprob": logprob, "bytes": list(piece.encode())}
