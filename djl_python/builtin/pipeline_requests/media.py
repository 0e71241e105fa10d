"""The images, audio and video of one request, in forms that name no file of the client's choice and no host."""

import io
import re
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np
from PIL import Image

from djl_python.builtin.pipeline_requests.tasks import MediaKind
from djl_python.serving.speech.audio import decode_audio
from djl_python.serving.vision.sources import FORMATS, decode, fetch
from protocol.config.media import ImageSource, PipelineLimits
from protocol.errors import InvalidRequest

_IMAGE_FORMATS = *FORMATS, "BMP", "PPM", "AVIF", "JPEG2000"
_URL = re.compile(r"[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]+")
_SHORT_PATH = re.compile(r"/.{0,255}")  # the base64 of a JPEG starts so too, but is longer
_VIDEO_FILE = re.compile(rb"\0...ftyp|\x1aE\xdf\xa3|RIFF....AVI |OggS|GIF8", re.DOTALL)  # a playlist names other files


class Media:
    """All of it is in memory at once, so the limits on pixels and seconds are for the sum."""

    def __init__(self, limits: PipelineLimits, sampling_rate: int, cleanup: ExitStack) -> None:
        self._limits, self._rate, self._cleanup = limits, sampling_rate, cleanup
        self._files = self._pixels = 0
        self.seconds = 0.0
        self._as_sent: list[tuple[Any, Any]] = []

    def load(self, field: str, value: Any, kind: MediaKind) -> Any:
        self._files += 1
        if self._files > self._limits.max_images:
            raise InvalidRequest(field, f"there are more than {self._limits.max_images} files (option.max_images)")
        if isinstance(value, Image.Image) and isinstance(file := getattr(value, "fp", None), io.BytesIO):
            value = file.getvalue()  # a body, of which only the header has been read
        if isinstance(value, str | bytes | bytearray):
            loaded = self._decode(field, self._read(field, value, kind), kind)
        else:
            loaded = value
        if kind == "audio":
            self._count_audio(field, loaded)
        elif kind == "image" or loaded is value:
            self._count_pixels(field, loaded)
        if isinstance(value, str):
            self._as_sent.append((loaded, value))
        return loaded

    def restore(self, result: Any) -> Any:
        """The result of a chat repeats its messages, which must show what the client sent."""
        if not self._as_sent:
            return result
        if type(result) is list and not (result and isinstance(result[0], float)):
            return list(map(self.restore, result))
        if type(result) is dict:
            return {key: self.restore(value) for key, value in result.items()}
        return next((sent for loaded, sent in self._as_sent if loaded is result), result)

    def _read(self, field: str, value: str | bytes | bytearray, kind: MediaKind) -> bytes:
        if not isinstance(value, str):
            self._limits.check_bytes(ImageSource(field, ""), len(value), kind)
            return bytes(value)
        if _URL.match(value):
            return fetch(ImageSource(field, value), self._limits, kind)
        if not _BASE64.fullmatch(value) or _SHORT_PATH.fullmatch(value):
            ways = "the body, base64, a data URL, or a URL on a host in option.allowed_media_domains"
            raise InvalidRequest(field, f"the {kind} must be {ways}; a path is never opened")
        return fetch(ImageSource(field, f"data:;base64,{value}"), self._limits, kind)

    def _decode(self, field: str, data: bytes, kind: MediaKind) -> Any:
        if kind == "image":
            return decode(ImageSource(field, ""), data, self._limits, _IMAGE_FORMATS).convert("RGB")
        if kind == "audio":
            return decode_audio(field, data, self._rate, self._limits.max_audio_seconds)
        if not _VIDEO_FILE.match(data):
            raise InvalidRequest(field, "the video is none of MP4, WebM, Matroska, AVI, Ogg, GIF")
        file = self._cleanup.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115 (pipelines want a path)
        file.write(data)
        file.flush()
        return file.name

    def _count_audio(self, field: str, audio: Any) -> None:
        rate = self._rate
        if isinstance(audio, dict):  # from an input formatter, since JSON holds no array
            audio, rate = audio.get("raw", audio.get("array")), audio.get("sampling_rate", rate)
        self.seconds += _size_of_array(field, audio, "audio") / rate
        if self.seconds > (most := self._limits.max_audio_seconds):
            raise InvalidRequest(field, f"there are more than {most:g} s of audio (option.max_audio_seconds)")

    def _count_pixels(self, field: str, image: Any) -> None:
        is_array = not isinstance(image, Image.Image)
        self._pixels += _size_of_array(field, image, "image") // 3 if is_array else image.width * image.height
        if self._pixels > (most := self._limits.max_image_pixels):
            raise InvalidRequest(field, f"the images have more than {most} pixels in all (option.max_image_pixels)")


def _size_of_array(field: str, value: Any, kind: MediaKind) -> int:
    array = value.numpy() if hasattr(value, "numpy") else value  # a tensor of torch
    if not (isinstance(array, np.ndarray) and array.dtype.kind in "buif" and array.size):
        raise InvalidRequest(field, f"the {kind} must be a file's bytes, base64, a URL or a tensor of numbers")
    return array.size
