"""From a dialect's inputs to an encoder's jobs, and from their rows to the reply."""

import math
import time
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator
from pydantic_core import to_json
from starlette.requests import Request

from frontend.failures import ClientLeft
from frontend.http.framing import JSON_HEADERS, dump, json_array
from frontend.http.job_response import JobResponse
from frontend.http.state import record_of
from frontend.jobs.job import Job
from frontend.jobs.wakeup import Wakeup
from frontend.models.handshake import EncoderModel
from frontend.models.model import ServedModel
from frontend.tokenizer_pool.tokenizer_set import Result
from protocol.errors import InvalidRequest
from protocol.json.schema import as_batch
from protocol.tokenizer.tokenizer import Side, Tokenizer
from protocol.wire.encoder_info import Source
from protocol.wire.encoding import TRUNCATED_HEADER, EncoderInput, EncodingRequest, split_by_tokens

Sources = Annotated[list[Any], BeforeValidator(as_batch, str | list[str] | list[int] | list[list[int]])]
Rows = Iterator["array[float]"]
Entry = TypeVar("Entry", bound=Source)

_CHARACTERS_IN_A_SLICE = 2**15
_CHARACTERS_IN_A_PART = 2**16
_CHARACTERS_FOR_A_CALL = 16  # what a call to the tokenizer costs beside its text
_MAX_UNPOOLED_VALUES = 2**24  # 32 inputs of 512 tokens, 1024 wide


@dataclass
class Encoding:
    """One request to an encoder, as jobs that each fit a pass."""

    request: Request
    model: ServedModel
    encoder: EncoderModel
    dimensions: int | None = None
    normalize: bool = False
    pools: bool = True  # else each token has a row
    jobs: list[Job] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # of each input, in tokens
    truncated: int = 0  # how many inputs were cut
    _changed: Wakeup = field(default_factory=Wakeup)

    @property
    def width(self) -> int:
        info = self.encoder.info
        return (self.dimensions or info.width) if self.pools else info.token_width

    async def submit(self, name: str, sources: Sequence[Source], cut: Side | None, prompt: str = "") -> None:
        """`name` is the field's. The caller has reserved a place in the queue."""
        info = self.encoder.info
        info.check_dimensions(self.dimensions)
        unfilled: list[EncoderInput] = []
        tokenize = partial(info.tokenize, field=name, cut=cut, prompt=prompt)
        async for tokenized in map_in_slices(self.request, self.encoder, tokenize, sources):
            self.lengths += (len(each.ids) for each, _ in tokenized)
            self.truncated += sum(is_cut for _, is_cut in tokenized)
            if not self.pools and sum(self.lengths) > (most := _MAX_UNPOOLED_VALUES // self.width):
                raise InvalidRequest(name, f"has more than {most} tokens in all, the limit for a vector of each")
            # Ids are packed as they come, since as Python's integers they take ten times the memory.
            *full, unfilled = split_by_tokens(unfilled + [each for each, _ in tokenized], info.max_batch_tokens)
            self.jobs += map(self._make_job, full)
        self.jobs.append(self._make_job(unfilled))
        self.model.submit(*self.jobs, has_reserved=True)
        self.model.ready_pool().dispatcher.metrics.note_truncated(self.truncated)

    def _make_job(self, inputs: list[EncoderInput]) -> Job:
        typed = EncodingRequest.model_construct(
            inputs=inputs, dimensions=self.dimensions, normalize=self.normalize, pools=self.pools
        )
        job = Job({}, [("data", typed.encode())], True, self._changed)
        job.input_tokens, job.waits_indefinitely = typed.input_tokens, True
        job.size += 4 * self.width * (len(inputs) if self.pools else job.input_tokens)
        return job


async def map_in_slices(
    request: Request, encoder: EncoderModel, work: Callable[[Tokenizer, Entry], Result], sources: Sequence[Entry]
) -> AsyncIterator[list[Result]]:
    """One short call to the tokenizer pool after another, so other requests get theirs in between."""
    start = characters = 0
    for stop, source in enumerate(sources, start=1):
        characters += min(count_characters(source), encoder.info.max_characters) + _CHARACTERS_FOR_A_CALL
        if characters >= _CHARACTERS_IN_A_SLICE or stop == len(sources):
            if start and await request.is_disconnected():
                raise ClientLeft
            yield await encoder.tokenizers.run(characters, partial(_map, work, sources[start:stop]))
            start, characters = stop, 0


def _map(work: Callable[[Tokenizer, Entry], Result], sources: Sequence[Entry], tokenizer: Tokenizer) -> list[Result]:
    return [work(tokenizer, source) for source in sources]


def count_characters(source: Source) -> int:
    """An id counts as one."""
    return sum(map(len, source)) if isinstance(source, tuple) else len(source)


class EncodingResponse(JobResponse):
    """Rows are held as float32 until all have come. `render` then gives the reply in small parts."""

    def __init__(self, encoding: Encoding, render: Callable[[Rows], Iterable[bytes]]) -> None:
        super().__init__(encoding.jobs)
        self._encoding, self._render = encoding, render
        self._matrices = [b""] * len(encoding.jobs)
        self.extra_headers: dict[str, str] = {}

    def head(self) -> tuple[int, dict[str, str]]:
        encoding, first, now = self._encoding, self.jobs[0], time.monotonic()
        arrived, started = record_of(encoding.request).began_at, first.started_at or now
        spans = {
            "compute": now - arrived,
            "total": now - arrived,
            "tokenization": self.jobs[-1].created_at - arrived,
            "queue": started - self.jobs[-1].created_at,
            "inference": now - started,
        }
        headers = {f"x-{name}-time": str(round(seconds * 1000)) for name, seconds in spans.items()}
        headers["x-compute-tokens"] = str(sum(encoding.lengths))
        if encoding.truncated:
            headers[TRUNCATED_HEADER] = str(encoding.truncated)
        return 200, JSON_HEADERS | headers | self.extra_headers

    def render_chunk(self, job_index: int, chunk: bytes) -> bytes:
        self._matrices[job_index] = chunk
        return b""

    def render_end(self) -> Iterable[bytes]:
        size = 4 * self._encoding.width
        return self._render(
            array("f", matrix[at : at + size]) for matrix in self._matrices for at in range(0, len(matrix), size)
        )


def render_vectors(rows: Rows) -> Iterator[bytes]:
    return json_array(to_json(row.tolist()) for row in rows)


def render_text(text: str) -> Iterator[bytes]:
    yield b'"'
    yield from (dump(text[at : at + _CHARACTERS_IN_A_PART])[1:-1] for at in range(0, len(text), _CHARACTERS_IN_A_PART))
    yield b'"'


def to_scores(logits: Sequence[float]) -> list[float]:
    """Softmax. The sigmoid of a lone logit is its softmax against zero."""
    rivals = [*logits, 0.0] if len(logits) == 1 else logits
    peak = max(rivals)
    total = sum(math.exp(logit - peak) for logit in rivals)
    return [math.exp(logit - peak) / total for logit in logits]
