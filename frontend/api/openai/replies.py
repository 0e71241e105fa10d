"""Render token events as a completion or a chat completion. A whole reply is a stream's pieces, joined."""

import itertools
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from frontend.api.openai import errors
from frontend.failures import Failure
from frontend.http import framing
from frontend.http.job_response import JobResponse, Rendered
from frontend.jobs.job import Job
from protocol import RELEASE
from protocol.chat.answer import AnswerEvent, AnswerPlan, AnswerReader, Block, Delta
from protocol.chat.openai import openai_reason, render_choice, render_logprob, render_usage
from protocol.chat.options import GenerationOptions, StreamOptions
from protocol.json.writer import WrittenArray
from protocol.wire.generation import TokenEvent, decode_events


class _Logprobs:
    """The entries of a choice that are not yet sent, by their key in its `logprobs`."""

    def __init__(self, keys: tuple[str, ...], start: "_Logprobs | None" = None) -> None:
        """They follow those of `start`, so the choices of one prompt share what is written of it."""
        self.columns: dict[str, WrittenArray] = {
            key: framing.written_array(start.columns[key] if start else None) for key in keys
        }
        self.offset: int = start.offset if start else 0  # characters of the tokens so far

    def take(self) -> dict[str, WrittenArray]:
        taken, self.columns = self.columns, {key: framing.written_array() for key in self.columns}
        return taken


@dataclass
class _Choice:
    index: int
    unsent: list[str]  # text, at first that of the echo
    logprobs: _Logprobs | None = None  # from its first token on
    tokens: int = 0
    logprob_sum: float = 0
    said: list[AnswerEvent] = field(default_factory=list)  # in a chat, in place of `unsent`
    has_begun: bool = False
    finish_reason: str | None = None


class _GenerationResponse(JobResponse):
    id_prefix: ClassVar[str]
    kind: ClassVar[str]
    streamed_kind: ClassVar[str]
    logprob_keys: ClassVar[tuple[str, ...]]

    def __init__(self, jobs: list[Job], body: GenerationOptions, model: str, echoes: list[str]) -> None:
        super().__init__(jobs)
        self.asked, self.has_signs_of_life = body, body.stream
        self._options = body.stream_options or StreamOptions()
        self._choices = [
            _Choice(index, [echoes[index // body.sequences]]) for index in range(len(jobs) * body.sequences)
        ]
        self._has_logprobs = body.alternatives is not None
        self._prompt_logprobs = [_Logprobs(self.logprob_keys) for _ in jobs] if self._has_logprobs else []
        self._begun = 0
        self._completion_tokens = 0
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._envelope = {
            "id": self.id,
            "object": self.streamed_kind if body.stream else self.kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"rollserve-{RELEASE}",  # optional for OpenAI's client, but not for TGI's
        }

    @abstractmethod
    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]:
        """With the `finish_reason`."""

    @abstractmethod
    def describe_token(self, event: TokenEvent, offset: int) -> tuple[Any, ...]:
        """Its entry for each of `logprob_keys`."""

    def add_text(self, choice: _Choice, event: TokenEvent) -> None:
        choice.unsent.append(event.text)

    def head(self) -> tuple[int, dict[str, str]]:
        return 200, framing.STREAM_HEADERS if self.asked.stream else framing.JSON_HEADERS

    def render_chunk(self, job_index: int, chunk: bytes) -> Iterator[bytes]:
        for event in decode_events(chunk):
            if event.in_prompt:
                self._list(self._prompt_logprobs[job_index], event)
                yield b""
            else:
                choice = self._choices[job_index * self.asked.sequences + event.sequence]
                self._add(job_index, choice, event)
                yield from self._stream(choice) if self.asked.stream else (b"",)

    def render_end(self) -> Rendered:
        if not self.asked.stream:
            best = (choice for job_index in range(len(self.jobs)) for choice in self._best_of(job_index))
            choices = (self._take(choice) | {"index": index} for index, choice in enumerate(best))
            return framing.dump_in_parts(self._envelope | {"choices": choices, "usage": self._usage()})
        usage = self._envelope | {"choices": [], "usage": self._usage()}
        return (framing.event(usage) if self._options.include_usage else b"") + errors.DONE

    def render_sign_of_life(self) -> bytes:
        return b":\n\n"

    def render_late_failure(self, failure: Failure) -> bytes:
        return framing.event(errors.error_body(failure)) + errors.DONE

    def _best_of(self, job_index: int) -> list[_Choice]:
        choices = self._choices[job_index * self.asked.sequences : (job_index + 1) * self.asked.sequences]
        if len(choices) > self.asked.n:
            choices.sort(key=lambda choice: -choice.logprob_sum / max(1, choice.tokens))
        return choices[: self.asked.n]

    def _add(self, job_index: int, choice: _Choice, event: TokenEvent) -> None:
        if self._has_logprobs and not choice.logprobs:
            choice.logprobs = _Logprobs(self.logprob_keys, self._prompt_logprobs[job_index])
        if self.asked.max_tokens == 0:
            choice.finish_reason = "length"
            return
        if choice.logprobs:
            self._list(choice.logprobs, event)
        self.add_text(choice, event)
        choice.tokens += 1
        choice.logprob_sum += event.logprob or 0.0
        choice.finish_reason = event.finish_reason
        self._completion_tokens += 1

    def _list(self, logprobs: _Logprobs, event: TokenEvent) -> None:
        for column, entry in zip(logprobs.columns.values(), self.describe_token(event, logprobs.offset), strict=True):
            column.append(entry)
        logprobs.offset += len(event.piece)

    def _stream(self, choice: _Choice) -> Iterator[bytes]:
        """Choices must first appear in index order, or OpenAI's client cannot accumulate them."""
        if choice.has_begun:
            yield from self.render_event(choice)
        while self._begun < len(self._choices) and (
            (next_up := self._choices[self._begun]).tokens or next_up.finish_reason
        ):
            yield from self.render_event(next_up)
            self._begun += 1

    def render_event(self, choice: _Choice) -> Iterable[bytes]:
        chunk: dict[str, Any] = self._envelope | {"choices": [self._take(choice)]}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        if not choice.logprobs:
            return (framing.event(chunk),)
        return framing.event_in_parts(chunk | {"choices": iter(chunk["choices"])})

    def _take(self, choice: _Choice) -> dict[str, Any]:
        text, logprobs = self.render_text(choice, "".join(choice.unsent)), choice.logprobs and choice.logprobs.take()
        choice.unsent, choice.has_begun = [], True
        return {
            "index": choice.index,
            **text,
            "logprobs": logprobs,
            "finish_reason": openai_reason(text["finish_reason"]),
        }

    def _usage(self) -> dict[str, Any]:
        prompt_tokens = sum(job.input_tokens for job in self.jobs)  # the worker counts those of images
        return render_usage(prompt_tokens, self._completion_tokens)


class CompletionResponse(_GenerationResponse):
    id_prefix, kind, streamed_kind = "cmpl", "text_completion", "text_completion"
    logprob_keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"

    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]:
        return {"text": text, "finish_reason": choice.finish_reason}

    def describe_token(self, event: TokenEvent, offset: int) -> tuple[Any, ...]:
        return event.piece, event.logprob, _top_by_text(event), offset


class ChatResponse(_GenerationResponse):
    id_prefix, kind, streamed_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    logprob_keys = ("content",)

    def __init__(self, jobs: list[Job], body: GenerationOptions, model: str, plan: AnswerPlan) -> None:
        super().__init__(jobs, body, model, [""])
        self._plan = plan
        self.readers = [AnswerReader(plan, f"{self.id} {index}") for index in range(body.sequences)]

    def add_text(self, choice: _Choice, event: TokenEvent) -> None:
        choice.said += self.readers[choice.index].push(event.text, event.finish_reason, event.id)

    def render_event(self, choice: _Choice) -> Iterable[bytes]:
        if choice.has_begun or not choice.logprobs:
            return super().render_event(choice)
        # OpenAI's client counts the logprobs of a choice's first chunk twice, so that chunk carries only the role.
        choice.has_begun = True
        no_text = [Delta(Block("text"), "")] * self.readers[choice.index].is_plain
        opening = _Choice(choice.index, [], _Logprobs(self.logprob_keys), said=[choice.said.pop(0), *no_text])
        return itertools.chain(super().render_event(opening), super().render_event(choice))

    def render_text(self, choice: _Choice, text: str) -> dict[str, Any]:
        events, choice.said = choice.said, []
        return render_choice(events, self.asked.stream, self._plan.thought_fields)

    def _usage(self) -> dict[str, Any]:
        (job,), thought = self.jobs, sum(reader.thought_tokens for reader in self.readers)
        return render_usage(job.input_tokens, self._completion_tokens, job.cached_tokens, thought)

    def describe_token(self, event: TokenEvent, offset: int) -> tuple[Any, ...]:
        return (render_logprob(event.piece, event.logprob, (other[1:] for other in event.top)),)


def _top_by_text(event: TokenEvent) -> dict[str, float] | None:
    if event.logprob is None:
        return None
    top: dict[str, float] = {}
    # Best first, so of two tokens with one text the likelier stays.
    for _, piece, logprob in (*event.top, (event.id, event.piece, event.logprob)):
        top.setdefault(piece, logprob)
    return top
