"""`/v1/audio/transcriptions` and `/v1/audio/translations`. The sound is decoded in a worker, never here."""

import html
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl import calls as djl
from frontend.api.openai import errors
from frontend.api.openai.errors import OPENAI
from frontend.api.typed_request import find_model
from frontend.failures import Failure, WrongKind
from frontend.http import framing
from frontend.http.job_response import JobResponse, Rendered
from frontend.http.operation import Operation
from frontend.jobs.job import Job
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire.messages import Content
from protocol.wire.transcription import (
    AUDIO,
    Segment,
    SpeechInfo,
    TranscriptEvent,
    TranscriptionRequest,
    decode_transcript,
)

_GRANULARITIES = "timestamp_granularities"
_LONGEST_FIELD = 2**16


class AudioForm(Schema):
    file: bytes = Field(json_schema_extra={"format": "binary"})
    model: str | None = None
    language: str | None = None
    prompt: str = Field("", max_length=2**14)
    temperature: float = Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)

    def to_request(self, task: Literal["transcribe", "translate"]) -> TranscriptionRequest:
        has_words = "word" in self.timestamp_granularities
        if has_words and self.response_format != "verbose_json":
            raise InvalidRequest(_GRANULARITIES, "needs response_format to be verbose_json")
        if self.stream and self.response_format not in ("json", "text"):
            raise InvalidRequest("stream", "needs response_format to be json or text")
        return TranscriptionRequest(
            **self.model_dump(include={"language", "prompt", "temperature"}),
            task=task,
            has_times=self.response_format not in ("json", "text"),
            has_word_times=has_words,
            is_streamed=self.stream,
        )


class Transcript(framing.ReplySchema):
    text: str
    usage: dict[str, Any]
    task: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[dict[str, Any]] | None = None
    words: list[dict[str, Any]] | None = None


class TranscriptChunk(framing.ReplySchema):
    type: Literal["transcript.text.delta", "transcript.text.done"]
    delta: str | None = None
    text: str | None = None


async def _serve(task: Literal["transcribe", "translate"], request: Request) -> Response:
    content = await djl.read_content(request)
    if not (sound := dict(content).get("file")):
        raise InvalidRequest("file", "must be a file of audio, in a form of the type multipart/form-data")
    model = await find_model(request, content, fields := _read_fields(content), ["transcriber"])
    model.ready_pool()
    if not model.speech:
        raise WrongKind(f"This route needs a Whisper model in a rolling batch, and {model.name} is none")
    form = AudioForm.parse(fields | {"file": sound})
    model.speech.check(typed := form.to_request(task))
    model.submit(job := Job(djl.own_properties(request), [("data", typed.encode()), (AUDIO, sound)], is_typed=True))
    return _TranscriptResponse(job, form.model_copy(update={"file": b""}), task, model.speech)


def _read_fields(content: Content) -> dict[str, Any]:
    """An empty one counts as absent."""
    fields: dict[str, Any] = {_GRANULARITIES: []}
    for given, value in content:
        if value and (name := given.removesuffix("[]")) in AudioForm.model_fields and name != "file":
            if len(value) > _LONGEST_FIELD:
                raise InvalidRequest(name, f"has {len(value)} bytes; the limit is {_LONGEST_FIELD}")
            text = value.decode(errors="replace")
            fields[name] = [*fields[name], text] if name == _GRANULARITIES else text
    return fields


class _TranscriptResponse(JobResponse):
    def __init__(self, job: Job, form: AudioForm, task: str, info: SpeechInfo) -> None:
        super().__init__([job])
        self._form, self._task, self._info, self.has_signs_of_life = form, task, info, form.stream
        self._text = ""
        self._windows: list[TranscriptEvent] = []

    def head(self) -> tuple[int, dict[str, str]]:
        if self._form.stream:
            return 200, framing.STREAM_HEADERS
        is_json = self._form.response_format.endswith("json")
        return 200, framing.JSON_HEADERS if is_json else {"content-type": "text/plain; charset=utf-8"}

    def render_chunk(self, job_index: int, chunk: bytes) -> Iterator[bytes]:
        for event in decode_transcript(chunk):
            self._text += (delta := event.text if self._text else event.text.lstrip())
            self._windows += [event] * (event.next_seek is not None)
            if delta and self._form.stream:
                yield framing.event({"type": "transcript.text.delta", "delta": delta})

    def render_end(self) -> Rendered:
        if self._form.stream:
            return framing.event({"type": "transcript.text.done", "text": self._text}) + errors.DONE
        segments, last = [each for window in self._windows for each in window.segments], self._windows[-1]
        usage = {"type": "duration", "seconds": math.ceil(last.duration)}
        reply: dict[str, Any] = {"text": self._text, "usage": usage}
        match self._form.response_format:
            case "text":
                return f"{self._text}\n".encode()
            case "srt":
                return "".join(f"{at}\n{_cue(each, ',', str)}" for at, each in enumerate(segments, 1)).encode()
            case "vtt":
                return "".join(["WEBVTT\n\n", *(_cue(each, ".", _as_vtt) for each in segments)]).encode()
            case "json":
                return framing.dump(reply)
        reply |= {"task": self._task, "language": self._info.languages[last.language], "duration": last.duration}
        reply["segments"] = [{"id": at} | each._asdict() for at, each in enumerate(segments)]
        if "word" in self._form.timestamp_granularities:
            words = (each for window in self._windows for each in window.words)
            reply["words"] = [each._replace(word=each.word.strip())._asdict() for each in words]
        return framing.dump(reply)

    def render_sign_of_life(self) -> bytes:
        return b":\n\n"

    def render_late_failure(self, failure: Failure) -> bytes:
        return framing.event(errors.error_body(failure)) + errors.DONE


_as_vtt = partial(html.escape, quote=False)


def _cue(segment: Segment, point: str, escape: Callable[[str], str]) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"

    # A blank line would end the cue.
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{escape(' '.join(segment.text.split()))}\n\n"


_route = partial(
    Operation, OPENAI, "POST", body=AudioForm, body_type="multipart/form-data", reply=Transcript, event=TranscriptChunk
)
ROUTES = [
    _route("/v1/audio/transcriptions", partial(_serve, "transcribe"), "Write down speech"),
    _route("/v1/audio/translations", partial(_serve, "translate"), "Translate speech into English"),
]
