"""The LoRA adapters that a worker knows by name, and those of them that it keeps in memory."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from djl_python.engine.weights.peft import PeftAdapter
from djl_python.serving.generator import Generator, ModelVariant
from djl_python.serving.loading import brings_tokenizer, load_tokenizer, read_chat_template, turn_endings
from djl_python.serving.text.grammars import Grammars
from protocol.config.settings import AdapterOptions, Options
from protocol.errors import InvalidRequest, LoadError, shorten
from protocol.system.file_digests import digest_of_folder
from protocol.wire.messages import FilesChanged
from protocol.wire.model_info import ChatTemplate

logger = logging.getLogger(__name__)

_CHANGED = "its files have changed since it was registered"


@dataclass(eq=False)
class LoraAdapter:
    name: str
    folder: Path
    digest: str  # of its files as they were registered. No others are ever loaded under it.
    is_pinned: bool
    chat_template: ChatTemplate
    has_own_tokenizer: bool
    kept: ModelVariant | None = None
    latest: Callable[[], ModelVariant | None] = lambda: None  # requests may hold on to one that is no longer kept
    used_at: float = 0


class LoraManager:
    """Safe to use from any thread. A request keeps the weights that it began with, whatever happens to their name."""

    def __init__(self, generator: Generator, template: ChatTemplate, options: Options, own: AdapterOptions) -> None:
        self.registered: dict[str, LoraAdapter] = {}
        self._engine = generator.engine
        self._base, self._base_template = generator.variant, template
        self._options, self._own = options, own
        self._lock = threading.RLock()

    def register(
        self, name: str, folder: Path, preloads: bool = True, pins: bool = False, expected: str | None = None
    ) -> LoraAdapter:
        """It takes the place of any of the same name. If this raises LoadError, nothing has changed.

        `expected` is the digest under which other workers have it.
        """
        if not self._own.enable_lora:
            raise LoadError("option.enable_lora is not set")
        digest = digest_of_folder(folder)
        if expected not in (None, digest):
            raise FilesChanged(_CHANGED)
        self._warn_of_other_base(name, self._open(folder).base_model)
        template = read_chat_template(folder, self._options)
        template.special_tokens = self._base_template.special_tokens | template.special_tokens
        template.takes_parts = self._base_template.takes_parts
        has_own_tokenizer = brings_tokenizer(folder, self._base.tokenizer)
        adapter = LoraAdapter(
            name, folder, digest, pins, template if template.source else self._base_template, has_own_tokenizer
        )
        with self._lock:
            self._check_pins(registered := self.registered | {name: adapter})
            if preloads or pins:
                adapter.used_at = time.monotonic()
                self._load(adapter)
            else:
                _check_unchanged(adapter)
            self._settle(registered)
        return adapter

    def unregister(self, name: str) -> None:
        with self._lock:
            self._settle({other: adapter for other, adapter in self.registered.items() if other != name})

    def find(self, name: str) -> LoraAdapter:
        if not (adapter := self.registered.get(name)):
            raise InvalidRequest("adapters", f"there is no adapter {shorten(repr(name))}")
        adapter.used_at = time.monotonic()
        return adapter

    def variant_of(self, adapter: LoraAdapter) -> ModelVariant:
        """This reads its files, unless it is `kept`."""
        if variant := adapter.kept:
            return variant
        with self._lock:
            try:
                variant = adapter.kept = adapter.latest() or self._load(adapter)
            except FilesChanged as error:
                problem = f"The adapter {adapter.name!r} cannot be loaded: {error}. Update it to serve the new ones"
                logger.error("%s", problem)
                raise RuntimeError(problem) from None
            except (LoadError, OSError) as error:
                logger.error("The adapter %r cannot be loaded: %s", adapter.name, error)
                raise RuntimeError(f"The adapter {adapter.name!r} cannot be loaded; the log has the cause") from None
            self._settle(self.registered)
        return variant

    def _open(self, folder: Path) -> PeftAdapter:
        return PeftAdapter(folder, self._engine.runner.adaptable, self._own.max_lora_rank)

    def _load(self, adapter: LoraAdapter) -> ModelVariant:
        lora = self._open(adapter.folder).load()
        lora.is_pinned = adapter.is_pinned
        tokenizer = load_tokenizer(adapter.folder, False) if adapter.has_own_tokenizer else self._base.tokenizer
        template, grammars = read_chat_template(adapter.folder, self._options), self._base.grammars
        eos_ids = self._base.eos_ids | turn_endings(tokenizer, template, self._engine.limits.vocab_size)
        if adapter.has_own_tokenizer or eos_ids != self._base.eos_ids:
            grammars = Grammars(tokenizer, self._engine.limits.vocab_size, eos_ids)
        _check_unchanged(adapter)
        variant = adapter.kept = ModelVariant(tokenizer, grammars, eos_ids, lora)
        adapter.latest = weakref.ref(variant)
        return variant

    def _check_pins(self, registered: dict[str, LoraAdapter]) -> None:
        pinned, most = sum(adapter.is_pinned for adapter in registered.values()), self._own.max_loras
        if pinned + (pinned < len(registered)) > most:
            raise LoadError(f"{pinned} pinned adapters leave no place for any other, since option.max_loras is {most}")

    def _settle(self, registered: dict[str, LoraAdapter]) -> None:
        """Those that are not pinned share the places that are left, in a step and in memory."""
        unpinned = [adapter for adapter in registered.values() if not adapter.is_pinned]
        places = max(1, self._own.max_loras - len(registered) + len(unpinned))
        for adapter in sorted((each for each in unpinned if each.kept), key=lambda each: -each.used_at)[places:]:
            adapter.kept = None
        self.registered, self._engine.scheduler.adapter_places = registered, places

    def _warn_of_other_base(self, name: str, base_model: str) -> None:
        """Only a warning, since copies of a model go by many names."""
        if (stem := Path(base_model).name.lower()) not in (self._options.model_id or stem).lower():
            logger.warning("The adapter %r fits this model, but names %r as its base", name, shorten(base_model, 200))


def _check_unchanged(adapter: LoraAdapter) -> None:
    """After the files are read, so that a write in between shows too."""
    if digest_of_folder(adapter.folder) != adapter.digest:
        raise FilesChanged(_CHANGED)
