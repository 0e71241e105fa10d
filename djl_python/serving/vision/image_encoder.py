"""A vision-language model's processor and vision tower. They run beside the engine's steps, not in them."""

import hashlib
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.runners.transformers.checkpoint import check_finite
from djl_python.engine.sequence import ImageEmbeddings
from djl_python.engine.weights.mapped import detach_from_files
from djl_python.serving.vision.sources import decode, fetch
from protocol.config.media import ImageLimits, ImageSource
from protocol.errors import InvalidRequest, shorten
from protocol.wire.generation import GenerationRequest, ModelLimits

_CACHED_BYTES = 2**28  # of embeddings. Each turn of a chat sends its images again.


class _ProcessedImage(NamedTuple):
    digest: bytes
    ids: list[int]  # that take the placeholder's place
    pixels: dict[str, Any]  # the processor's output, until the tower has run
    embeddings: Floats | None = None


class ImageEncoder:
    """Safe to use from any thread."""

    def __init__(self, folder: Path, limits: ImageLimits, threads: int) -> None:
        torch.set_num_threads(threads)
        self._limits = limits
        self._processor: Any = transformers.AutoProcessor.from_pretrained(folder)
        self._model = _load_without_decoder(folder)
        self.placeholder: str = self._processor.image_token
        self._placeholder_id: int = self._model.config.image_token_id
        self._cache: OrderedDict[bytes, _ProcessedImage] = OrderedDict()  # least recently used first
        self._cache_lock, self._processor_lock, self._tower_lock = (threading.Lock() for _ in range(3))

    def encode(
        self, request: GenerationRequest, model: ModelLimits
    ) -> tuple[GenerationRequest, tuple[ImageEmbeddings, ...]]:
        """Give each placeholder in the prompt its image's tokens. Every check comes before the tower runs."""
        field, prompt = request.images[0].field, request.prompt_ids
        self._limits.check(request.images)
        places = [place for place, token in enumerate(prompt) if token == self._placeholder_id]
        if len(places) != len(request.images):
            counts = f"{len(places)} times, for {len(request.images)} images"
            raise InvalidRequest(field, f"the prompt has {self.placeholder} {counts}; it stands for an image only")
        ids, starts = prompt[: places[0]], []
        for source, place, end in zip(request.images, places, [*places[1:], len(prompt)], strict=True):
            starts.append((len(ids), seen := self._preprocess(source)))
            ids = [*ids, *seen.ids, *prompt[place + 1 : end]]
            room = model.room_after(source.field, ids)
        images = tuple(
            ImageEmbeddings(
                seen.digest, start + np.flatnonzero(np.equal(seen.ids, self._placeholder_id)), self._embed(seen)
            )
            for start, seen in starts
        )
        changes = {"prompt_ids": ids, "max_new_tokens": min(request.max_new_tokens, room), "images": []}
        return request.model_copy(update=changes), images

    def _preprocess(self, source: ImageSource) -> _ProcessedImage:
        digest = hashlib.sha256(data := fetch(source, self._limits)).digest()
        if seen := self._recall(digest):
            return seen
        image = decode(source, data, self._limits)
        try:
            return _ProcessedImage(digest, *self.process(image))
        except ValueError as error:
            raise InvalidRequest(source.field, f"the image cannot be used: {shorten(str(error), 200)}") from None

    def process(self, image: Image.Image) -> tuple[list[int], dict[str, Any]]:
        settings = {"add_special_tokens": False, "return_tensors": "pt"} | (self._limits.mm_processor_kwargs or {})
        with self._processor_lock:
            processed = dict(self._processor(text=self.placeholder, images=[image], **settings))
        processed.pop("attention_mask", None)
        return processed.pop("input_ids")[0].tolist(), processed

    def _embed(self, seen: _ProcessedImage) -> Floats:
        if seen.embeddings is not None:
            return seen.embeddings
        with self._tower_lock, torch.inference_mode():  # one at a time, since each pass can use every core
            if (cached := self._recall(seen.digest)) and cached.embeddings is not None:
                return cached.embeddings
            output = self._model.get_image_features(**seen.pixels, return_dict=True).pooler_output
            embeddings: Floats = torch.cat([part.reshape(-1, part.shape[-1]) for part in output]).numpy()
            if len(embeddings) != (tokens := seen.ids.count(self._placeholder_id)):
                raise RuntimeError(f"The processor gave an image {tokens} tokens, but the model {len(embeddings)}")
            self._remember(seen._replace(pixels={}, embeddings=embeddings))
        return embeddings

    def _recall(self, digest: bytes) -> _ProcessedImage | None:
        with self._cache_lock:
            if digest in self._cache:
                self._cache.move_to_end(digest)
            return self._cache.get(digest)

    def _remember(self, seen: _ProcessedImage) -> None:
        with self._cache_lock:
            self._cache[seen.digest] = seen
            while sum(np.asarray(each.embeddings).nbytes for each in self._cache.values()) > _CACHED_BYTES:
                self._cache.popitem(last=False)


def _load_without_decoder(folder: Path) -> Any:
    """The engine has the decoder's layers, and transformers need not list them as left over."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config.num_hidden_layers = 0
    transformers.logging.disable_progress_bar()
    loader: Any = transformers.AutoModelForImageTextToText
    usual = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model, report = loader.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    finally:
        transformers.logging.set_verbosity(usual)
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint has no {min(report['missing_keys'])}")
    model.set_input_embeddings(None)
    model.set_output_embeddings(None)
    check_finite(dict(model.named_parameters()))
    detach_from_files(model)
    return model
