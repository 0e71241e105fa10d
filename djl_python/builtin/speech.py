"""Calls to Whisper on the engine: typed ones from OpenAI's routes, and the bodies of a pipeline on DJL's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from djl_python.builtin.pipeline_requests.media import Media
from djl_python.engine.kernels.memory import Floats
from djl_python.inputs import Input
from djl_python.outputs import to_bytes
from djl_python.serving.preparation import Procedure, Waiting
from djl_python.serving.replies import Item, failed_item
from djl_python.serving.speech.audio import decode_audio
from djl_python.serving.speech.features import SAMPLING_RATE
from djl_python.serving.speech.transcriber import Transcriber, Transcription
from protocol.config.media import PipelineLimits
from protocol.errors import InvalidRequest
from protocol.json.schema import parse_json_object
from protocol.wire.batch import TENANT
from protocol.wire.journal import Journal
from protocol.wire.transcription import AUDIO, TranscriptEvent, TranscriptionRequest


class _Decoding(BaseModel):
    model_config = ConfigDict(extra="forbid")

    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    max_new_tokens: PositiveInt | None = None
    num_beams: Literal[1] = 1
    do_sample: Literal[False] = False


class _PipelineParameters(_Decoding):
    """Those of transformers' pipeline that the engine honours."""

    return_timestamps: bool | Literal["word"] | None = None
    generate_kwargs: _Decoding = _Decoding()


class SpeechCalls:
    def __init__(self, model: Transcriber, limits: PipelineLimits) -> None:
        self._model, self._limits, self.info = model, limits, model.info

    def read_typed(self, item: Input) -> Procedure:
        request = TranscriptionRequest.model_validate_json(item.get_as_bytes())
        hear = partial(decode_audio, "file", item.get_as_bytes(AUDIO), SAMPLING_RATE, self._limits.max_audio_seconds)
        return partial(self._answer, request, item.properties.get(TENANT, ""), hear, None)

    def read_raw(self, item: Input) -> Procedure | None:
        """None for a request that only transformers' pipeline can answer, or refuse."""
        content_type = (item.get_property("Content-Type") or "").lower()
        files = (value for name, value in item.content if name not in ("seed", "model_name", "model_version"))
        sound: Any = bytes(item.get_as_bytes() or max(files, key=len))  # a form may have any name for it
        parameters = _PipelineParameters()
        if content_type.startswith(("text/", "tensor/", "application/x-npy")):
            return None
        if "json" in content_type or sound[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            fields = parse_json_object(sound, self._limits)
            try:
                parameters = _PipelineParameters.model_validate(fields.get("parameters") or {})
            except ValidationError:
                return None
            if not isinstance(sound := fields.get("inputs"), str):
                return None
        asked = parameters.model_dump(exclude_none=True) | parameters.generate_kwargs.model_dump(exclude_none=True)
        times = parameters.return_timestamps
        request = TranscriptionRequest(**asked, has_times=bool(times), has_word_times=times == "word")
        hear = partial(Media(self._limits, SAMPLING_RATE, ExitStack()).load, "inputs", sound, "audio")
        return partial(self._answer, request, item.properties.get(TENANT, ""), hear, partial(_as_pipeline, request))

    def _answer(
        self,
        request: TranscriptionRequest,
        tenant: str,
        hear: Callable[[], Floats],
        render: Callable[[list[TranscriptEvent]], bytes] | None,
        journal: Journal | None,
    ) -> Waiting[Item]:
        """Without `render`, the events are the reply."""
        try:
            yield from (transcription := Transcription(self._model, request, tenant, journal)).run(hear)
        except InvalidRequest as error:
            return failed_item(str(error), 424 if render else 400)
        return {
            "data": render(transcription.events) if render else "",
            "last": True,
            "content_type": "application/json",
        }


def _as_pipeline(request: TranscriptionRequest, events: list[TranscriptEvent]) -> bytes:
    if request.has_word_times:
        chunks = [(each.word, each.start, each.end) for event in events for each in event.words]
    else:
        chunks = [(each.text, each.start, each.end) for event in events for each in event.segments]
    timed = {"chunks": [{"timestamp": times, "text": text} for text, *times in chunks]} if request.has_times else {}
    return to_bytes({"text": "".join(event.text for event in events)} | timed)
