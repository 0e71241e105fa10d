"""What the dialects with one answer to a request share: its options, the answer so far, and the response."""

import base64
import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from frontend.failures import Failure
from frontend.http import framing
from frontend.http.job_response import JobResponse, Rendered
from frontend.jobs.job import Job
from protocol.chat.answer import AnswerEvent, AnswerPlan, AnswerReader, Block, Close, Delta, Open
from protocol.chat.pipeline import ChatOptions
from protocol.wire.generation import TokenEvent, decode_events

Json = dict[str, Any]

_SEAL = "rollserve.1."  # clients store what it begins, so it has a version


class AnswerOptions(ChatOptions):
    clamps = True  # agents ask for 32,000 tokens, whatever the model

    n: Literal[1] = 1
    best_of: Literal[1] | None = None


@dataclass
class Passage:
    """A block of the answer, as far as it has come."""

    block: Block
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """Of a whole call. With no grammar they may not be JSON."""
        with contextlib.suppress(ValueError, RecursionError):
            framing.dump(parsed := json.loads(self.text))  # 1e999 can be read, but not written
            return dict(parsed)
        return {}


class AnswerWriter(ABC):
    """A dialect's subclass turns events into its stream, and the passages into its whole reply."""

    stream_headers: ClassVar = framing.STREAM_HEADERS
    id: str | None = None

    def __init__(self, job: Job, plan: AnswerPlan | None, id_seed: str) -> None:
        self.job, self.reader = job, AnswerReader(plan, id_seed)
        self.passages: list[Passage] = []
        self.generated = 0
        self.finish_reason: str | None = None  # that of the last token

    @abstractmethod
    def write(self, event: AnswerEvent) -> Iterable[bytes]:
        """The passages already have the event."""

    @abstractmethod
    def write_sign_of_life(self) -> Iterable[bytes]: ...

    @abstractmethod
    def write_failure(self, failure: Failure) -> Iterable[bytes]: ...

    @abstractmethod
    def whole(self) -> Rendered: ...

    def read(self, token: TokenEvent) -> Iterator[AnswerEvent]:
        self.generated, self.finish_reason = self.generated + 1, token.finish_reason
        for event in self.reader.push(token.text, token.finish_reason, token.id):
            match event:
                case Open(block):
                    self.passages.append(Passage(block))
                case Delta(_, text):
                    self.passages[-1].pieces.append(text)
                case Close(_, is_whole):
                    self.passages[-1].is_whole = is_whole
            yield event

    def text_of(self, kind: str) -> str:
        return "".join(each.text for each in self.passages if each.block.kind == kind)


class AnswerResponse(JobResponse):
    def __init__(self, writer: AnswerWriter, is_streamed: bool) -> None:
        super().__init__([writer.job])
        self.writer, self.id, self.readers = writer, writer.id, [writer.reader]
        self.is_streamed = self.has_signs_of_life = is_streamed

    def head(self) -> tuple[int, dict[str, str]]:
        return 200, self.writer.stream_headers if self.is_streamed else framing.JSON_HEADERS

    def render_chunk(self, job_index: int, chunk: bytes) -> Iterator[bytes]:
        for token in decode_events(chunk):
            for event in self.writer.read(token):
                yield from self.render_event(event)

    def render_event(self, event: AnswerEvent) -> Iterable[bytes]:
        return self.writer.write(event) if self.is_streamed else (b"",)

    def render_end(self) -> Rendered:
        return b"" if self.is_streamed else self.writer.whole()

    def render_sign_of_life(self) -> Rendered:
        return self.writer.write_sign_of_life()

    def render_late_failure(self, failure: Failure) -> bytes:
        return b"".join(self.writer.write_failure(failure))


def seal(thought: str) -> str:
    """For a field that clients send back unread. It is only encoded."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unseal(sealed: object) -> str:
    """Empty for another server's."""
    with contextlib.suppress(ValueError):
        if isinstance(sealed, str) and sealed.startswith(_SEAL):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""
