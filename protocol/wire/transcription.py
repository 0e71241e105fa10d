"""The typed request for speech, and its events. The sound itself travels beside it, as the entry `audio`."""

from typing import Literal, NamedTuple

import msgpack
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, TypeAdapter

from protocol.errors import InvalidRequest, shorten

AUDIO = "audio"
SPEECH_INFO = "speech_info"  # in the output of the warm-up call


class TranscriptionRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    task: Literal["transcribe", "translate"] | None = None  # by default the model's own
    language: str | None = None  # a code or a name. Without one, it is detected.
    prompt: str = Field("", max_length=2**14)
    temperature: float = Field(0, ge=0, le=2)
    max_new_tokens: PositiveInt | None = None  # in each window
    has_times: bool = False  # of segments. Long audio always has them.
    has_word_times: bool = False
    is_streamed: bool = False  # then no text is taken back

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class SpeechInfo(BaseModel):
    languages: dict[str, str]  # each code's name
    translates: bool
    times_words: bool

    def check(self, request: TranscriptionRequest) -> None:
        self.find_language(request.language)
        if request.task == "translate" and not self.translates:
            raise InvalidRequest("model", "knows only English, and does not translate")
        if request.has_word_times and not self.times_words:
            problem = "the times of words need alignment_heads in the model's generation_config.json"
            raise InvalidRequest("timestamp_granularities", problem)

    def find_language(self, given: str | None) -> str | None:
        """Its code. A region, as in en-US, does not count."""
        if not (name := (given or "").strip(" <|>").lower().replace("_", "-").partition("-")[0]):
            return None
        if code := next((code for code, known in self.languages.items() if name in (code, known)), None):
            return code
        raise InvalidRequest("language", f"{shorten(repr(given))} is none of {', '.join(sorted(self.languages))}")


class Word(NamedTuple):
    word: str  # with the space before it
    start: float
    end: float


class Segment(NamedTuple):
    """As OpenAI's API has it. Times are seconds, and the last four describe its whole window."""

    seek: int  # where that begins, in frames of 10 ms
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptEvent(NamedTuple):
    """What the text grows by. The last event of each window has all else."""

    text: str
    next_seek: int | None = None
    language: str = ""
    duration: float = 0.0  # of the whole sound
    segments: tuple[Segment, ...] = ()
    words: tuple[Word, ...] = ()


_validate = TypeAdapter(TranscriptEvent).validate_python


def encode_transcript(event: TranscriptEvent) -> bytes:
    packed: bytes = msgpack.packb(event)
    return packed


def decode_transcript(packed: bytes | bytearray) -> list[TranscriptEvent]:
    """Of events that lie end to end."""
    (events := msgpack.Unpacker(max_buffer_size=0)).feed(packed)
    return list(map(_validate, events))
