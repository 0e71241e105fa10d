"""Go through a request's inputs, and put the media itself wherever a pipeline would look for its address."""

import os
import re
from typing import Any

from PIL import Image

from djl_python.builtin.pipeline_requests.media import Media
from djl_python.builtin.pipeline_requests.tasks import Kind, MediaKind, Task
from protocol.errors import InvalidRequest, shorten

_PART_KINDS: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "images", "image_url"), "image"),
    **dict.fromkeys(("audio", "audios", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "videos", "video_url"), "video"),
}
_SOURCE_KEYS = "url", "path", "base64", "data", "data_base64"
_ADDRESS = re.compile(r"://|\.\./|^\s*(file:|[/~]|\./)", re.IGNORECASE)


def load_inputs(field: str, value: Any, task: Task, media: Media) -> Any:
    if task.kind == "unknown":
        refuse_addresses(field, value)
        return media.load(field, value, "image") if isinstance(value, Image.Image) else value
    if isinstance(value, list | tuple):
        return type(value)(load_inputs(f"{field}.{at}", item, task, media) for at, item in enumerate(value))
    if not isinstance(value, dict) or task.kind == "audio":
        return load_field(field, value, task.kind, media)
    if task.takes_chats and "role" in value:
        return _load_message(field, value, task, media)
    for key in value.keys() - task.fields.keys():
        known = f"; its fields are {', '.join(task.fields)}" if task.fields else ""
        raise InvalidRequest(f"{field}.{shorten(key)}", f"is not a field of this task's input{known}")
    return {key: load_field(f"{field}.{key}", item, task.fields[key], media) for key, item in value.items()}


def load_field(field: str, value: Any, kind: Kind, media: Media) -> Any:
    if kind == "text" or kind == "unknown" or value is None:
        return value
    if kind == "assets":
        if not isinstance(value, dict):
            raise InvalidRequest(field, "must be an object")
        return {key: media.load(f"{field}.{shorten(key)}", _source_in(item), "image") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [load_field(f"{field}.{at}", item, kind, media) for at, item in enumerate(value)]
    return media.load(field, value, kind)


def refuse_addresses(field: str, value: Any) -> None:
    """For a pipeline that we do not know, any text may be what it opens."""
    if isinstance(value, dict):
        for key, item in value.items():
            refuse_addresses(f"{field}.{shorten(str(key))}", item)
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            refuse_addresses(f"{field}.{at}", item)
    elif isinstance(value, str) and (_ADDRESS.search(value) or os.path.lexists(value)):
        problem = "looks like a URL or a path, which this pipeline might open. Send media as the body or a data URL"
        raise InvalidRequest(field, problem)


def _load_message(field: str, message: dict[str, Any], task: Task, media: Media) -> dict[str, Any]:
    for key in message.keys() & _PART_KINDS.keys():
        raise InvalidRequest(f"{field}.{key}", "media must be a part of the message's content")
    if isinstance(content := message.get("content"), str | None):
        return message
    if not isinstance(content, list):
        raise InvalidRequest(f"{field}.content", "must be a string or a list of parts")
    parts = [_load_part(f"{field}.content.{at}", part, task, media) for at, part in enumerate(content)]
    return message | {"content": parts}


def _load_part(field: str, part: Any, task: Task, media: Media) -> Any:
    """Processors differ in the keys that they open, so a part of media keeps only the one that was loaded."""
    if isinstance(part, str):
        return part
    if not (isinstance(part, dict) and isinstance(name := part.get("type"), str)):
        raise InvalidRequest(field, "must be an object with a type")
    keys = [key for key in part if key in _PART_KINDS or key in _SOURCE_KEYS]
    if not keys:  # a tool's result may have parts of its own
        return _load_message(field, part, task, media) if isinstance(part.get("content"), list) else part
    if not (task.chats_have_media and (kind := _PART_KINDS.get(name))):
        raise InvalidRequest(f"{field}.{keys[0]}", f"this task takes no media in a part of type {shorten(name)!r}")
    if len(keys) > 1:
        raise InvalidRequest(field, f"has both {keys[0]} and {keys[1]}")
    key = keys[0] if keys[0] in (kind, "url") else "url"
    return {"type": kind, key: load_field(f"{field}.{keys[0]}", _source_in(part[keys[0]]), kind, media)}


def _source_in(value: Any) -> Any:
    """As in OpenAI's `{"url": ...}` and `{"data": ..., "format": "wav"}`."""
    return next((value[key] for key in _SOURCE_KEYS if key in value), value) if isinstance(value, dict) else value
