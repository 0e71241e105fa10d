"""Decide whether a model gets images. torch is imported only if it does."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from djl_python.engine.engine import Engine
from djl_python.engine.models.vision_language import DECODER_MODULES, WITH_KERNELS_ONLY
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import report_progress
from djl_python.serving.hub import locate_mmproj
from protocol.config.media import ImageLimits
from protocol.config.settings import Options
from protocol.errors import LoadError
from protocol.system.file_digests import stamp_of

if TYPE_CHECKING:
    from djl_python.serving.vision.image_encoder import ImageEncoder

logger = logging.getLogger(__name__)


def load_image_encoder(
    checkpoint: Checkpoint, limits: ImageLimits, options: Options, engine: Engine
) -> "ImageEncoder | None":
    kind, parts = checkpoint.config.get("model_type"), checkpoint.gguf_parts
    mmproj = locate_mmproj(parts[0], Path.cwd(), options) if parts else None
    if not (limits.max_images and (mmproj or "vision_config" in checkpoint.config)):
        return None
    if not (mmproj or kind in DECODER_MODULES or kind in WITH_KERNELS_ONLY):
        known = ", ".join([*DECODER_MODULES, *WITH_KERNELS_ONLY])
        logger.warning("A %r model is served for text only; images need one of %s", kind, known)
        return None
    if kind in WITH_KERNELS_ONLY and not isinstance(engine.runner, KernelRunner):
        logger.warning("A %r model is served for text only; its images need the CPU kernels", kind)
        return None
    report_progress("Loading the vision tower")
    try:
        return _load(checkpoint, mmproj, limits, options, engine)
    except Exception as error:  # a processor can raise anything, also for a package that it lacks
        cause = " ".join(str(error).split())
        if kind in DECODER_MODULES or (mmproj and options.mmproj):
            raise LoadError(f"Cannot prepare for images: {cause}. For text only, set option.max_images=0") from None
        # Such models are often used for text alone, and a folder may hold another model's mmproj.
        logger.warning("This model is served for text only, since it cannot be prepared for images: %s", cause)
        return None


def _load(
    checkpoint: Checkpoint, mmproj: Path | None, limits: ImageLimits, options: Options, engine: Engine
) -> "ImageEncoder":
    from PIL import Image

    from djl_python.serving.vision.image_encoder import ImageEncoder
    from djl_python.serving.vision.mmproj import read_mmproj
    from djl_python.serving.vision.tower import Tower, read_folder

    files = read_mmproj(mmproj, checkpoint) if mmproj else read_folder(checkpoint)
    tower = Tower(files, options, engine.thread_pool.active)
    if tower.whole_image_tokens > engine.runner.whole_image_tokens:
        raise ValueError(f"an image has {tower.whole_image_tokens} tokens, which are more than the decoder takes")
    identity = limits.mm_processor_kwargs, mmproj and stamp_of(mmproj)
    image_encoder = ImageEncoder(files.processor, tower, limits, repr(identity).encode())
    image_encoder.process(Image.new("RGB", (64, 64)))  # so that a bad option.mm_processor_kwargs shows now
    logger.info("Vision tower: %s%s", tower.name, f"; from {mmproj.name}" if mmproj else "")
    return image_encoder
