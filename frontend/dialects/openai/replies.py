"""Render token events as a text completion. A whole reply is a stream's pieces, joined."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from frontend.dialects.openai import wire
from frontend.dialects.openai.schema import Completion, StreamOptions
from frontend.exchange import JobResponse
from frontend.failures import Failure
from frontend.job import Job
from protocol.generation import TokenEvent, decode_events


@dataclass
class _Choice:
    index: int
    echo: str  # the prompt's text, until it is sent
    events: list[TokenEvent] = field(default_factory=list)  # not yet sent
    offset: int = 0
    finish_reason: str | None = None

    def take(self, with_logprobs: bool) -> dict[str, Any]:
        text = self.echo + "".join(event.text for event in self.events if not event.in_prompt)
        logprobs = self._logprobs() if with_logprobs else None
        self.echo, self.events = "", []
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _logprobs(self) -> dict[str, Any]:
        offsets = []
        for event in self.events:
            offsets.append(self.offset)
            self.offset += len(event.piece)
        return {
            "tokens": [event.piece for event in self.events],
            "token_logprobs": [event.logprob for event in self.events],
            "top_logprobs": [_top_logprobs(event) for event in self.events],
            "text_offset": offsets,
        }


def _top_logprobs(event: TokenEvent) -> dict[str, float] | None:
    if event.logprob is None:
        return None
    top: dict[str, float] = {}
    # Best first, so of two tokens with one text the likelier stays.
    for _, piece, logprob in (*event.top, (event.id, event.piece, event.logprob)):
        top.setdefault(piece, logprob)
    return top


class CompletionResponse(JobResponse):
    def __init__(self, jobs: list[Job], body: Completion, model: str, echoes: list[str], prompt_tokens: int) -> None:
        super().__init__(jobs)
        self._body = body
        self._options = body.stream_options or StreamOptions()
        self._choices = [_Choice(index, echoes[index // body.n]) for index in range(len(jobs) * body.n)]
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def head(self) -> tuple[int, dict[str, str]]:
        if self._body.stream:
            return 200, {"content-type": "text/event-stream", "x-accel-buffering": "no"}
        return 200, {"content-type": "application/json"}

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        choices = self._choices[job_index * self._body.n : (job_index + 1) * self._body.n]
        rendered = b""
        for event in decode_events(chunk):
            if event.in_prompt:
                for choice in choices:
                    choice.events.append(event)
            else:
                rendered += self._add(choices[event.sequence], event)
        return rendered

    def render_end(self) -> bytes:
        if not self._body.stream:
            choices = [choice.take(self._body.logprobs is not None) for choice in self._choices]
            return wire.dump(self._envelope | {"choices": choices, "usage": self._usage()})
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return (wire.event(usage) if self._options.include_usage else b"") + wire.DONE

    def render_late_failure(self, failure: Failure) -> bytes:
        return wire.event(wire.error_body(failure)) + wire.DONE

    def _add(self, choice: _Choice, event: TokenEvent) -> bytes:
        if not self._body.max_tokens:
            choice.finish_reason = "length"
        else:
            choice.events.append(event)
            choice.finish_reason = event.finish_reason and ("length" if event.finish_reason == "length" else "stop")
            self._completion_tokens += 1
        if not self._body.stream:
            return b""
        chunk = self._envelope | {"choices": [choice.take(self._body.logprobs is not None)]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return wire.event(chunk)

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
