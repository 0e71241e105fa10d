"""The most that one request may ask of a transformers pipeline, which serves nobody else meanwhile."""

from pydantic import PositiveInt

from protocol.config.images import ImageLimits
from protocol.config.settings import JsonLimits, RequestLimits, Seconds


class PipelineLimits(RequestLimits, ImageLimits, JsonLimits):
    """The limits on the number and bytes of images hold for files of audio and video too."""

    max_pipeline_inputs: PositiveInt = 2048
    max_pipeline_tokens: PositiveInt | None = None  # by default 32,768, or the model's context if that is more
    max_audio_seconds: Seconds = 600
