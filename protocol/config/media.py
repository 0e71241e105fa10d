"""The media of a request, as URLs, and the limits that can be checked without opening them."""

import re
from typing import Any, NamedTuple

from pydantic import Field, Json, NonNegativeInt, PositiveInt

from protocol.config.settings import JsonLimits, RequestLimits, Seconds, Settings
from protocol.errors import InvalidRequest

_MARKUP_START = "![]("
_MOST_URL_CHARACTERS = 8192  # of one that is fetched


class ImageSource(NamedTuple):
    field: str  # for errors
    url: str

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"


class ImageLimits(Settings):
    """Options, apart from the others since handlers of users' own have their own meanings for such names."""

    max_images: NonNegativeInt = 8
    max_image_bytes: PositiveInt = 20 * 2**20
    max_image_pixels: int = Field(2**26, ge=1, le=2**27)  # Pillow opens no more than 179 million
    allowed_media_domains: str = ""
    mm_processor_kwargs: dict[str, Any] | Json[dict[str, Any]] | None = None

    @property
    def allowed_hosts(self) -> set[str]:
        """They may be written with commas, or as a JSON list."""
        return set(re.findall(r"\[[0-9a-f:]+\][:\d]*|[^\s,\"'\[\]]+", self.allowed_media_domains.lower()))

    def check(self, images: list[ImageSource]) -> None:
        if len(images) > self.max_images:
            problem = f"there are more than {self.max_images} images (option.max_images)"
            raise InvalidRequest(images[self.max_images].field, problem)
        for image in images:
            if image.is_inline:
                self.check_bytes(image, len(image.url) * 2 // 3 - 100)  # at least, with line breaks in its base64
            elif len(image.url) > _MOST_URL_CHARACTERS:
                raise InvalidRequest(
                    image.field, f"an image must be a data URL, or one of at most {_MOST_URL_CHARACTERS} characters"
                )

    def check_bytes(self, image: ImageSource, size: int, kind: str = "image") -> None:
        if size > self.max_image_bytes:
            raise InvalidRequest(
                image.field, f"the {kind} has more than {self.max_image_bytes} bytes (option.max_image_bytes)"
            )

    def split_markup(self, field: str, text: str, placeholder: str) -> tuple[str, list[ImageSource]]:
        """Put the placeholder for each `![](URL)`."""
        pieces: list[str] = []
        images, end = [], 0
        while (start := text.find(_MARKUP_START, end)) >= 0 and (close := text.find(")", start)) >= 0:
            pieces += text[end:start], placeholder
            images.append(ImageSource(field, text[start + len(_MARKUP_START) : close]))
            self.check(images)
            end = close + 1
        return "".join([*pieces, text[end:]]), images


class PipelineLimits(RequestLimits, ImageLimits, JsonLimits):
    """For a request to a transformers pipeline or to Whisper. In a pipeline, those on images hold for all media."""

    max_pipeline_inputs: PositiveInt = 2048
    max_pipeline_tokens: PositiveInt | None = None  # by default 32,768, or the model's context if that is more
    max_audio_seconds: Seconds = 600
