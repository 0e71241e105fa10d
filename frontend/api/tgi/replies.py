"""Render token events as TGI's whole reply or its stream."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from frontend.api.tgi import errors
from frontend.api.tgi.schema import Generate
from frontend.failures import Failure
from frontend.http import framing
from frontend.http.job_response import JobResponse, Rendered
from frontend.jobs.job import Job
from protocol.json.writer import WrittenArray
from protocol.wire.generation import FinishReason, GenerationRequest, TokenEvent, decode_events


@dataclass
class _Answer:
    index: int
    texts: list[str] = field(default_factory=list)  # one for each token
    logprob_sum: float = 0
    finish_reason: FinishReason | None = None
    # These two only if the reply will list them.
    tokens: WrittenArray = field(default_factory=framing.written_array)
    top_tokens: WrittenArray = field(default_factory=framing.written_array)

    def mean_logprob(self) -> float:
        return self.logprob_sum / max(1, len(self.texts))


class GenerateResponse(JobResponse):
    def __init__(
        self,
        job: Job,
        body: Generate,
        typed: GenerationRequest,
        special_ids: frozenset[int],
        arrived_at: float,
        is_listed: bool,
    ) -> None:
        """`is_listed` is for `/`, which wraps the reply in a list."""
        super().__init__([job])
        self._body, self._typed, self._special_ids = body, typed, special_ids
        self._arrived_at, self._is_listed = arrived_at, is_listed
        asked = body.parameters
        self._prefix = body.inputs if asked.return_full_text else ""
        self._lists_tokens = (asked.details or asked.decoder_input_details) and not body.stream
        self._prefill = framing.written_array()
        self._answers = list(map(_Answer, range(typed.sequences)))

    def head(self) -> tuple[int, dict[str, str]]:
        headers = errors.COMPUTE_TYPE | {"x-compute-characters": str(len(self._body.inputs))}
        if self._body.stream:
            return 200, framing.STREAM_HEADERS | headers
        (job,), now, generated = self.jobs, time.monotonic(), len(max(self._answers, key=_Answer.mean_logprob).texts)
        started = job.started_at or now
        spans = {
            "x-total-time": now - self._arrived_at,
            "x-validation-time": job.created_at - self._arrived_at,
            "x-queue-time": started - job.created_at,
            "x-inference-time": now - started,
            "x-time-per-token": (now - started) / max(1, generated),
        }
        counts = {"x-prompt-tokens": job.input_tokens, "x-generated-tokens": generated}
        counts |= {name: round(seconds * 1000) for name, seconds in spans.items()}
        headers |= {name: str(count) for name, count in counts.items()}
        return 200, framing.JSON_HEADERS | headers | {"x-compute-time": f"{now - self._arrived_at:.6f}"}

    def render_chunk(self, job_index: int, chunk: bytes) -> Iterator[bytes]:
        for event in decode_events(chunk):
            if event.in_prompt:
                self._prefill.append({"id": event.id, "text": event.piece, "logprob": event.logprob})
                continue
            self._add(self._answers[event.sequence], event)
            if self._body.stream and event.finish_reason:
                yield from framing.event_in_parts(self._stream(event))  # it has the whole text
            else:
                yield framing.event(self._stream(event)) if self._body.stream else b""

    def render_end(self) -> Rendered:
        if self._body.stream:
            return b""  # `[DONE]` would be parsed as JSON
        best, *others = sorted(self._answers, key=_Answer.mean_logprob, reverse=True)
        reply: dict[str, Any] = {"generated_text": self._text(best)}
        if self._lists_tokens:
            losers = ({"generated_text": self._text(answer)} | self._details(answer) for answer in others)
            reply["details"] = self._details(best) | ({"best_of_sequences": losers} if others else {})
        return framing.dump_in_parts(iter([reply]) if self._is_listed else reply)

    def render_late_failure(self, failure: Failure) -> bytes:
        return framing.event(errors.render_error(failure)[1])

    def _add(self, answer: _Answer, event: TokenEvent) -> None:
        answer.texts.append(event.text)
        answer.logprob_sum += event.logprob or 0.0
        answer.finish_reason = event.finish_reason
        if self._lists_tokens:
            answer.tokens.append(self._token(event.id, event.piece, event.logprob))
            answer.top_tokens.append(self._top(event))

    def _stream(self, event: TokenEvent) -> dict[str, Any]:
        (answer,) = self._answers
        has_details = event.finish_reason and self._body.parameters.details
        return {
            "index": len(answer.texts),
            "token": self._token(event.id, event.piece, event.logprob),
            **({"top_tokens": self._top(event)} if event.top else {}),
            "generated_text": self._text(answer) if event.finish_reason else None,
            "details": self._ending(answer) | {"input_length": self.jobs[0].input_tokens} if has_details else None,
        }

    def _details(self, answer: _Answer) -> dict[str, Any]:
        top = {"top_tokens": answer.top_tokens} if self._typed.top_logprobs else {}
        return self._ending(answer) | {"prefill": self._prefill, "tokens": answer.tokens} | top

    def _ending(self, answer: _Answer) -> dict[str, Any]:
        sampling = self._typed.sampling
        return {
            "finish_reason": "length" if len(answer.texts) == self._typed.max_new_tokens else answer.finish_reason,
            "generated_tokens": len(answer.texts),
            "seed": sampling.seed + answer.index if sampling.temperature else None,
        }

    def _text(self, answer: _Answer) -> str:
        return self._prefix + "".join(answer.texts)

    def _top(self, event: TokenEvent) -> list[dict[str, Any]]:
        return [self._token(*alternative) for alternative in event.top]

    def _token(self, token: int, text: str, logprob: float | None) -> dict[str, Any]:
        return {"id": token, "text": text, "logprob": logprob, "special": token in self._special_ids}
