"""Where each pipeline task takes text, and where media."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from djl_python.builtin.tasks import (
    CLASSIFICATION,
    FEATURES,
    GENERATION,
    QUESTIONS,
    SEQUENCE_TO_SEQUENCE,
    SUMMARIZATION,
    TRANSLATION,
)

MediaKind = Literal["image", "audio", "video"]
Kind = MediaKind | Literal["text", "assets", "unknown"]


class Task(NamedTuple):
    kind: Kind  # of an input that is not an object
    fields: Mapping[str, Kind] = {}  # of one that is
    takes_chats: bool = False
    chats_have_media: bool = False
    generates: bool = False


_TEXT, _IMAGE, _AUDIO = Task("text"), Task("image"), Task("audio")
_PAIRS = Task("text", {"text": "text", "text_pair": "text"})
_MULTIMODAL = Task("text", {"text": "text", "images": "image", "audio": "audio", "videos": "video"}, True, True, True)
_SPEECH = Task("text", {}, True, True, True)
UNKNOWN = Task("unknown")

TASKS = {
    GENERATION: Task("text", takes_chats=True, generates=True),
    **dict.fromkeys((SEQUENCE_TO_SEQUENCE, SUMMARIZATION, TRANSLATION), Task("text", generates=True)),
    QUESTIONS: Task("text", {"question": "text", "context": "text"}),
    CLASSIFICATION: _PAIRS,
    "sentiment-analysis": _PAIRS,
    FEATURES: _TEXT,
    "fill-mask": _TEXT,
    "token-classification": _TEXT,
    "ner": _TEXT,
    "zero-shot-classification": _TEXT,
    "table-question-answering": Task("text", {"table": "text", "query": "text"}),
    "decision": Task("text", {"state": "text", "questions": "text", "model": "text", "assets": "assets"}),
    "text-to-audio": _SPEECH,
    "text-to-speech": _SPEECH,
    "automatic-speech-recognition": Task("audio", generates=True),
    "audio-classification": _AUDIO,
    "zero-shot-audio-classification": _AUDIO,
    "depth-estimation": _IMAGE,
    "image-classification": _IMAGE,
    "image-feature-extraction": _IMAGE,
    "image-segmentation": _IMAGE,
    "keypoint-matching": _IMAGE,
    "mask-generation": _IMAGE,
    "object-detection": _IMAGE,
    "zero-shot-image-classification": _IMAGE,
    "zero-shot-object-detection": Task("image", {"image": "image", "candidate_labels": "text"}),
    "document-question-answering": Task("image", {"image": "image", "question": "text", "word_boxes": "text"}),
    "video-classification": Task("video"),
    "image-text-to-text": _MULTIMODAL,
    "any-to-any": _MULTIMODAL,
}


def task_of(pipeline: Any) -> Task:
    """A pipeline that came with the checkpoint may read anything under a familiar name."""
    is_remote_code = type(pipeline).__module__.startswith("transformers_modules.")
    return UNKNOWN if is_remote_code else TASKS.get(pipeline.task, UNKNOWN)
