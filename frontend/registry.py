"""The models of one server, by name and version."""

import asyncio
import itertools
from collections.abc import Iterator

from frontend.config.model import ModelSource
from frontend.failures import BadRequest, Conflict, ModelNotFound, Unavailable
from frontend.model import ServedModel, Services
from protocol.errors import shorten


class Registry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._models: list[ServedModel] = []
        self._leaving: set[ServedModel] = set()
        self._turns: dict[str, Iterator[int]] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def add(self, source: ModelSource) -> ServedModel:
        if any((model.name, model.source.version) == (source.name, source.version) for model in self):
            version = f" version {source.version}" if source.version else ""
            raise Conflict(f"Model {source.name}{version} is already registered")
        self._models.append(model := ServedModel(source, self.services))
        self._turns.setdefault(source.name, itertools.count())
        return model

    async def remove(self, model: ServedModel) -> None:
        """New requests find it gone at once. Running ones finish."""
        if model not in self._models:
            return
        self._models.remove(model)
        self._leaving.add(model)
        await model.stop(Unavailable(f"Model {model.name} was unregistered"), drains=True)
        self._leaving.discard(model)

    async def stop(self) -> None:
        shutdown = Unavailable("The server is shutting down")
        await asyncio.gather(*(model.stop(shutdown) for model in (*self._models, *self._leaving)))

    def versions(self, name: str, version: str | None = None) -> list[ServedModel]:
        """A model also answers to its `served_model_name` and its `model_id`."""
        named = [model for model in self if model.name == name] or [model for model in self if name in model.aliases]
        if found := [model for model in named if version in (None, model.source.version)]:
            return found
        raise ModelNotFound(f"Model not found: {shorten(name)}" + (f" version {shorten(version)}" if version else ""))

    def find(self, name: str | None, version: str | None = None) -> ServedModel:
        """With no name, the only start-up model. With no version, those that can serve take turns."""
        if not name:
            names = {model.name for model in self if model.source.is_startup} or {model.name for model in self}
            if len(names) != 1:
                raise BadRequest(f"Name a model; this server has {', '.join(sorted(names)) or 'none'}")
            (name,) = names
        versions = self.versions(name, version)
        if len(versions) > 1:
            versions = [model for model in versions if model.can_serve] or versions
        return versions[next(self._turns[versions[0].name]) % len(versions)]
