"""Render token events as TGI's whole reply or its stream."""

import time
from typing import Any

from frontend.dialects import framing
from frontend.dialects.tgi import wire
from frontend.dialects.tgi.schema import Generate
from frontend.exchange import JobResponse
from frontend.failures import Failure
from frontend.job import Job
from protocol.generation import GenerationRequest, TokenEvent, decode_events, mean_logprob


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
        """`is_listed` is for `/`, which wraps the reply in a list and by default repeats the prompt."""
        super().__init__([job])
        self._body, self._typed, self._special_ids = body, typed, special_ids
        self._arrived_at, self._is_listed = arrived_at, is_listed
        asked = body.parameters
        self._prefix = body.inputs if (is_listed if asked.return_full_text is None else asked.return_full_text) else ""
        self._prefill: list[dict[str, Any]] = []
        self._answers: list[list[TokenEvent]] = [[] for _ in range(typed.sequences)]

    def head(self) -> tuple[int, dict[str, str]]:
        headers = wire.COMPUTE_TYPE | {"x-compute-characters": str(len(self._body.inputs))}
        if self._body.stream:
            return 200, framing.STREAM_HEADERS | headers
        (job,), now, generated = self.jobs, time.monotonic(), len(max(self._answers, key=mean_logprob))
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

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        rendered = b""
        for event in decode_events(chunk):
            if event.in_prompt:
                self._prefill.append({"id": event.id, "text": event.piece, "logprob": event.logprob})
            else:
                self._answers[event.sequence].append(event)
                rendered += framing.event(self._stream(event)) if self._body.stream else b""
        return rendered

    def render_end(self) -> bytes:
        if self._body.stream:
            return b""  # `[DONE]` would be parsed as JSON
        best, *others = sorted(self._answers, key=lambda answer: -mean_logprob(answer))
        reply: dict[str, Any] = {"generated_text": self._text(best)}
        if self._body.parameters.details or self._body.parameters.decoder_input_details:
            losers = [{"generated_text": self._text(answer)} | self._details(answer) for answer in others]
            reply["details"] = self._details(best) | ({"best_of_sequences": losers} if losers else {})
        return framing.dump([reply] if self._is_listed else reply)

    def render_late_failure(self, failure: Failure) -> bytes:
        return framing.event(wire.render_error(failure)[1])

    def _stream(self, event: TokenEvent) -> dict[str, Any]:
        (answer,) = self._answers
        has_details = event.finish_reason and self._body.parameters.details
        return {
            "index": len(answer),
            "token": self._token(event.id, event.piece, event.logprob),
            **({"top_tokens": self._top(event)} if event.top else {}),
            "generated_text": self._text(answer) if event.finish_reason else None,
            "details": self._ending(answer) | {"input_length": self.jobs[0].input_tokens} if has_details else None,
        }

    def _details(self, answer: list[TokenEvent]) -> dict[str, Any]:
        tokens = [self._token(event.id, event.piece, event.logprob) for event in answer]
        top = {"top_tokens": list(map(self._top, answer))} if self._typed.top_logprobs else {}
        return self._ending(answer) | {"prefill": self._prefill, "tokens": tokens} | top

    def _ending(self, answer: list[TokenEvent]) -> dict[str, Any]:
        sampling = self._typed.sampling
        return {
            "finish_reason": "length" if len(answer) == self._typed.max_new_tokens else answer[-1].finish_reason,
            "generated_tokens": len(answer),
            "seed": sampling.seed + answer[-1].sequence if sampling.temperature else None,
        }

    def _text(self, answer: list[TokenEvent]) -> str:
        return self._prefix + "".join(event.text for event in answer)

    def _top(self, event: TokenEvent) -> list[dict[str, Any]]:
        return [self._token(*alternative) for alternative in event.top]

    def _token(self, token: int, text: str, logprob: float | None) -> dict[str, Any]:
        return {"id": token, "text": text, "logprob": logprob, "special": token in self._special_ids}
