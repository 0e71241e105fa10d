"""Every local model, on one server. The first request that names one loads it, and an idle one leaves."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path

from frontend.background_tasks import BackgroundTasks
from frontend.config.model import MODEL_ID, ModelSource, read_model_config
from frontend.config.startup import default_name, overrides_for
from frontend.config.urls import HUB_SCHEME
from frontend.failures import Failure, as_failure
from frontend.jobs.caller import CURRENT_REQUEST
from frontend.loading.hub_cache import LocalModel, find_local, list_local
from frontend.loading.memory import estimate_mb
from frontend.models.model import ServedModel
from frontend.models.registry import Registry
from protocol.config.properties import Entry
from protocol.errors import LoadError
from protocol.system.resources import free_memory

logger = logging.getLogger(__name__)

_NO_FOLDER = Path("/nonexistent")


@dataclass
class _Loaded:
    source: ModelSource
    megabytes: int
    used_at: float = field(default_factory=time.monotonic)


class Library:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._config = registry, registry.services.config
        self.is_on = self._config.settings.library
        self._loaded: dict[str, _Loaded] = {}
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._tasks = BackgroundTasks()

    async def list_unloaded(self) -> list[LocalModel]:
        models = await asyncio.to_thread(list_local) if self.is_on else []
        return [model for model in models if not self._registry.matching(model.name)]

    def seconds_left(self, model: ServedModel) -> float | None:
        """None for a model that stays."""
        entry = self._loaded.get(model.aliases[0])
        return entry.used_at + self._config.settings.library_idle_seconds - time.monotonic() if entry else None

    async def load(self, name: str | None) -> None:
        """Does nothing for a name that is served otherwise, or is no local model's. It never downloads."""
        if not (self.is_on and name):
            return
        if (served := self._registry.matching(name)) and not any(
            each.source.url.removeprefix(HUB_SCHEME) in self._loading for each in served
        ):
            self._touch(name)
            return
        if not (local := await asyncio.to_thread(find_local, name)):
            return
        if record := CURRENT_REQUEST.get():
            record.check_model(local.name)
            record.admit()
        if local.name not in self._loading and not self._registry.matching(local.name):
            loading = self._loading[local.name] = asyncio.create_task(self._load(local))
            loading.add_done_callback(lambda _: self._loading.pop(local.name).cancelled() or loading.exception())
        if local.name in self._loading:
            await asyncio.shield(self._loading[local.name])  # a client that leaves stops no load
        for model in self._registry.matching(local.name):
            model.other_names.add(name)
        self._touch(local.name)

    def expire(self, model: ServedModel) -> None:
        self._tasks.start(self.unload(model.aliases[0]))

    async def unload(self, name: str) -> None:
        """Its running requests finish first."""
        if (entry := self._loaded.pop(name, None)) and (model := self._find(entry)):
            logger.info("Unloading %s", name)
            await self._registry.remove(model)

    async def _load(self, local: LocalModel) -> None:
        url = HUB_SCHEME + local.name
        named = {MODEL_ID: str(local.path), "option.served_model_name": local.name}
        source = ModelSource(url, default_name(url), origin="request")
        overrides = overrides_for(source, self._config.model_overrides)
        overrides |= {key: Entry(value, "the library") for key, value in named.items()}
        source = ModelSource(url, source.name, None, overrides, origin="request")
        async with self._one_at_a_time:
            try:
                config = await asyncio.to_thread(read_model_config, source, _NO_FOLDER, self._config)
                need = config.settings.required_memory_mb or await asyncio.to_thread(
                    estimate_mb, config, str(local.path)
                )
                await self._make_room(local.name, need, config.settings.reserved_memory_mb)
                self._registry.start(model := self._registry.add(source))
                try:
                    await model.loaded()
                except LoadError:
                    await self._registry.remove(model)
                    raise
            except LoadError as error:
                raise as_failure(error) from None
        entry = self._loaded[local.name] = _Loaded(source, need)
        self._tasks.start(self._unload_when_idle(local.name, entry))

    async def _make_room(self, name: str, need: int, reserve: int) -> None:
        """Nothing leaves unless that makes enough room."""
        self._loaded = {each: entry for each, entry in self._loaded.items() if self._find(entry)}
        room = (free_memory() >> 20) - reserve
        if most := self._config.settings.library_memory_mb:
            room = min(room, most - sum(entry.megabytes for entry in self._loaded.values()))
        idle = sorted(filter(self._is_idle, self._loaded), key=lambda each: self._loaded[each].used_at)
        if need > (most_room := room + sum(self._loaded[each].megabytes for each in idle)):
            busy = ", beside the models that are at work" * (len(idle) < len(self._loaded))
            raise Failure(f"{name} needs about {need} MB of memory, and there are {max(0, most_room)} MB{busy}", 507)
        for each in idle:
            if room < need and each in self._loaded:
                room += self._loaded[each].megabytes
                await self.unload(each)

    async def _unload_when_idle(self, name: str, entry: _Loaded) -> None:
        while self._loaded.get(name) is entry and (model := self._find(entry)):
            if model.pool and not self._is_idle(name):
                await model.pool.until_idle()
                entry.used_at = time.monotonic()
            if (left := self.seconds_left(model) or 0) <= 0 and self._loaded.get(name) is entry:
                await self.unload(name)
            await asyncio.sleep(min(left, 1))

    def _touch(self, name: str) -> None:
        for model in self._registry.matching(name):
            if entry := self._loaded.get(model.aliases[0]):
                entry.used_at = time.monotonic()

    def _find(self, entry: _Loaded) -> ServedModel | None:
        """A reload replaces the object."""
        return next((model for model in self._registry if model.name == entry.source.name), None)

    def _is_idle(self, name: str) -> bool:
        model = self._find(self._loaded[name])
        return not (model and model.pool) or model.pool.is_idle
