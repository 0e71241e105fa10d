"""The models of one server, by name and version."""

import asyncio
import itertools
import logging
from collections.abc import Iterator, Sequence

from frontend.chores import Chores
from frontend.config.model import ModelSource
from frontend.failures import BadRequest, Conflict, ModelNotFound, Unavailable
from frontend.model import Kind, ServedModel, Services
from frontend.traffic import SHUTTING_DOWN
from protocol.errors import shorten

logger = logging.getLogger(__name__)


class Registry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._models: list[ServedModel] = []
        self._unlisted: set[ServedModel] = set()  # on their way in or out
        self.reloading = asyncio.Lock()  # a model takes twice its memory meanwhile, so they take turns
        self._drains = Chores()
        self._turns: dict[str, Iterator[int]] = {}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def add(self, source: ModelSource) -> ServedModel:
        if self._lookup(source.name, source.version):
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
        self._unlisted.add(model)
        await model.stop(Unavailable(f"Model {model.name} was unregistered"), drains=True)
        self._unlisted.discard(model)

    async def reload(self, name: str, version: str | None) -> None:
        """Load the model's files anew and switch to them. If that fails, nothing changes."""
        async with self.reloading:
            old = self._lookup(name, version)
            if old is None or old.state == "PENDING":
                logger.warning("%s", problem := f"Model {name} {'is still loading' if old else 'was removed'}")
                raise Conflict(problem)
            logger.info("Reloading %s", name)
            self._unlisted.add(new := ServedModel(old.source, self.services))
            try:
                new.start(old.adapters)
                await new.loaded()
                if old not in self._models:
                    raise Conflict(f"Model {name} was removed")
            except BaseException as error:
                logger.error("%s was not reloaded. %s", name, str(error) or "The reload was cancelled")
                await new.stop(Unavailable("The reload failed"))
                raise
            finally:
                self._unlisted.discard(new)
            self._models[self._models.index(old)] = new
            self._unlisted.add(old)
            self._drains.start(self._stop_when_idle(old))
            logger.info("Reloaded %s", name)

    async def stop(self) -> None:
        shutdown = Unavailable(SHUTTING_DOWN)
        await asyncio.gather(*(model.stop(shutdown) for model in (*self._models, *self._unlisted)))

    def versions(self, name: str, version: str | None = None) -> list[ServedModel]:
        """A model also answers to its `served_model_name` and its `model_id`."""
        named = [model for model in self if model.name == name] or [model for model in self if name in model.aliases]
        if found := [model for model in named if version in (None, model.source.version)]:
            return found
        raise ModelNotFound(f"Model not found: {shorten(name)}" + (f" version {shorten(version)}" if version else ""))

    def find(self, name: str | None, version: str | None = None, kinds: Sequence[Kind] = ()) -> ServedModel:
        """With no name, the only start-up model, of the first of `kinds` that the server has.

        With no version, those that can serve take turns.
        """
        if not name:
            of_kind = ([model for model in self if model.kind == kind] for kind in kinds)
            models = next(filter(None, of_kind), self._models)
            names = {model.name for model in models if model.source.is_startup} or {model.name for model in models}
            if len(names) != 1:
                raise BadRequest(f"Name a model; this server has {', '.join(sorted(names)) or 'none'}")
            (name,) = names
        versions = self.versions(name, version)
        if len(versions) > 1:
            versions = [model for model in versions if model.can_serve] or versions
        return versions[next(self._turns[versions[0].name]) % len(versions)]

    def _lookup(self, name: str, version: str | None) -> ServedModel | None:
        return next((model for model in self if (model.name, model.source.version) == (name, version)), None)

    async def _stop_when_idle(self, model: ServedModel) -> None:
        if model.pool:
            await model.pool.until_idle()
        await model.stop(Unavailable(f"Model {model.name} was reloaded"))
        self._unlisted.discard(model)
