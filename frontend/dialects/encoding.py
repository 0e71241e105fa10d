"""From a dialect's inputs to an encoder's jobs, and from their rows to the reply."""

import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from frontend.dialects.framing import JSON_HEADERS
from frontend.dialects.typed_call import Call
from frontend.exchange import JobResponse
from frontend.failures import Failure
from frontend.job import Job
from protocol.encoder_info import EncoderInfo, Source
from protocol.encoding import EncoderInput, EncodingRequest, split_by_tokens
from protocol.schema import as_batch
from protocol.text.tokenizer import Side, Tokenizer

Sources = Annotated[list[Any], BeforeValidator(as_batch, str | list[str] | list[int] | list[list[int]])]


async def submit_encoding(
    call: Call,
    field: str,
    sources: Sequence[Source],
    cut: Side | None,
    prompt: str = "",
    dimensions: int | None = None,
    normalize: bool = False,
) -> list[Job]:
    """A large request becomes several jobs, each of which fits one pass."""
    info, tokenizers = call.encoder()
    info.check_dimensions(dimensions)
    inputs = await tokenizers.run(call.request.state.body_bytes, partial(_tokenize, info, field, sources, cut, prompt))
    parts = split_by_tokens(inputs, info.max_batch_tokens)
    requests = [
        EncodingRequest.model_construct(inputs=part, dimensions=dimensions, normalize=normalize) for part in parts
    ]
    return call.submit(requests, is_patient=True)


def _tokenize(
    info: EncoderInfo, field: str, sources: Sequence[Source], cut: Side | None, prompt: str, tokenizer: Tokenizer
) -> list[EncoderInput]:
    return [info.tokenize(tokenizer, field, source, cut, prompt) for source in sources]


class EncodingResponse(JobResponse):
    def __init__(
        self,
        call: Call,
        jobs: list[Job],
        render_row: Callable[["array[float]"], Any],
        render_all: Callable[[list[Any]], bytes],
        dimensions: int | None = None,
    ) -> None:
        """Rows are rendered as they arrive, so a large reply never holds up the event loop for long."""
        super().__init__(jobs)
        self._call, self._render_row, self._render_all = call, render_row, render_all
        self._width = dimensions or call.encoder().info.width
        self._rows: list[list[Any]] = [[] for _ in jobs]
        self.extra_headers: dict[str, str] = {}

    def head(self) -> tuple[int, dict[str, str]]:
        arrived, first, now = self._call.request.state.arrived_at, self.jobs[0], time.monotonic()
        started = first.started_at or now
        spans = {
            "compute": now - arrived,
            "total": now - arrived,
            "tokenization": first.created_at - arrived,
            "queue": started - first.created_at,
            "inference": now - started,
        }
        headers = {f"x-{name}-time": str(round(seconds * 1000)) for name, seconds in spans.items()}
        return 200, JSON_HEADERS | headers | self.extra_headers | {"x-compute-tokens": str(count_tokens(self.jobs))}

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        values, width = array("f", chunk), self._width
        self._rows[job_index] = [self._render_row(values[at : at + width]) for at in range(0, len(values), width)]
        return b""

    def render_end(self) -> bytes:
        return self._render_all([row for rows in self._rows for row in rows])

    def render_late_failure(self, failure: Failure) -> bytes:
        raise failure  # nothing is sent before the end, so no failure is late


def count_tokens(jobs: list[Job]) -> int:
    return sum(job.input_tokens for job in jobs)
