"""Decide whether a model gets images. torch is imported only if it does."""

import logging
from typing import TYPE_CHECKING

from djl_python.engine.models.vision_language import DECODER_MODULES
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import report_progress
from protocol.config.media import ImageLimits
from protocol.errors import LoadError

if TYPE_CHECKING:
    from djl_python.serving.vision.image_encoder import ImageEncoder

logger = logging.getLogger(__name__)


def load_image_encoder(checkpoint: Checkpoint, limits: ImageLimits, threads: int) -> "ImageEncoder | None":
    if "vision_config" not in checkpoint.config or not limits.max_images:
        return None
    if (kind := checkpoint.config.get("model_type")) not in DECODER_MODULES:
        logger.warning("A %r model is served for text only; images need one of %s", kind, ", ".join(DECODER_MODULES))
        return None
    report_progress("Loading the vision tower")
    from PIL import Image

    from djl_python.serving.vision.image_encoder import ImageEncoder

    try:
        image_encoder = ImageEncoder(checkpoint.folder, limits, threads)
        image_encoder.process(Image.new("RGB", (64, 64)))  # so that a bad option.mm_processor_kwargs shows now
    except Exception as error:  # a processor can raise anything, also for a package that it lacks
        cause = " ".join(str(error).split())
        raise LoadError(f"Cannot prepare for images: {cause}. For text only, set option.max_images=0") from None
    return image_encoder
