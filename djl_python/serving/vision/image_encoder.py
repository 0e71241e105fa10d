"""A vision-language model's processor and vision tower. They run beside the engine's steps, not in them."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.sequence import ImageEmbeddings
from djl_python.serving.vision.sources import decode, fetch
from djl_python.serving.vision.tower import Tower
from protocol.config.media import ImageLimits, ImageSource
from protocol.errors import InvalidRequest, shorten
from protocol.wire.generation import GenerationRequest, ModelLimits

_CACHED_BYTES = 2**28  # of embeddings. Each turn of a chat sends its images again.


class _ProcessedImage(NamedTuple):
    digest: bytes
    ids: list[int]  # that take the placeholder's place
    pixels: dict[str, Any]  # the processor's output, until the tower has run
    columns: int  # of tokens, if the decoder is told
    embeddings: Floats | None = None


class ImageEncoder:
    """Safe to use from any thread."""

    def __init__(self, processor: Any, tower: Tower, limits: ImageLimits, identity: bytes) -> None:
        """`identity` is what embeddings depend on beside the model and the image. Cached prefixes are named by it."""
        self._processor, self._tower, self._limits, self._identity = processor, tower, limits, identity
        self.placeholder: str = processor.image_token
        self._placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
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
        ids, ends = prompt[: places[0]], []
        for source, place, end in zip(request.images, places, [*places[1:], len(prompt)], strict=True):
            seen = self._preprocess(source)
            # The token that stands for a patch is never looked up, and a GGUF file may lack it.
            ids = self._join(ids, [token if token < model.vocab_size else 0 for token in seen.ids])
            ends.append((len(ids), seen))
            room = model.room_after(source.field, ids := self._join(ids, prompt[place + 1 : end]))
        images = tuple(self._place(seen, end - len(seen.ids)) for end, seen in ends)
        changes = {"prompt_ids": ids, "max_new_tokens": min(request.max_new_tokens, room), "images": []}
        return request.model_copy(update=changes), images

    def _join(self, left: list[int], right: list[int]) -> list[int]:
        """Gemma's processor puts line breaks around an image. They are tokenised together with the text beside them."""
        if self._tower.whole_image_tokens and left and right:
            with self._processor_lock:
                tokenizer = self._processor.tokenizer
                seam = tokenizer.encode(text := tokenizer.decode([left[-1], right[0]]), add_special_tokens=False)
            if "\N{REPLACEMENT CHARACTER}" not in text:
                return [*left[:-1], *seam, *right[1:]]
        return left + right

    def _place(self, seen: _ProcessedImage, start: int) -> ImageEmbeddings:
        positions = start + np.flatnonzero(np.equal(seen.ids, self._tower.image_token_id))
        return ImageEmbeddings(
            seen.digest, positions, self._embed(seen), self._tower.whole_image_tokens > 0, seen.columns
        )

    def _preprocess(self, source: ImageSource) -> _ProcessedImage:
        digest = hashlib.sha256(self._identity + (data := fetch(source, self._limits))).digest()
        if seen := self._recall(digest):
            return seen
        image = decode(source, data, self._limits)
        try:
            return _ProcessedImage(digest, *self.process(image))
        except ValueError as error:
            raise InvalidRequest(source.field, f"the image cannot be used: {shorten(str(error), 200)}") from None

    def process(self, image: Image.Image) -> tuple[list[int], dict[str, Any], int]:
        settings = {"add_special_tokens": False, "return_tensors": "pt"} | (self._limits.mm_processor_kwargs or {})
        with self._processor_lock:
            processed = dict(self._processor(text=self.placeholder, images=[image], **settings))
        for of_text in ("attention_mask", "token_type_ids"):
            processed.pop(of_text, None)
        columns = (
            int(grid[0, 2]) // self._tower.merge_size if (grid := processed.get("image_grid_thw")) is not None else 0
        )
        return processed.pop("input_ids")[0].tolist(), processed, columns

    def _embed(self, seen: _ProcessedImage) -> Floats:
        if seen.embeddings is not None:
            return seen.embeddings
        with self._tower_lock:  # one at a time, since each pass can use every core
            if (cached := self._recall(seen.digest)) and cached.embeddings is not None:
                return cached.embeddings
            embeddings = self._tower.embed(seen.pixels)
            if len(embeddings) != (tokens := seen.ids.count(self._tower.image_token_id)):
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
