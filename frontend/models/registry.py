"""The models of one server, by name and version."""

import asyncio
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial

from frontend.background_tasks import BackgroundTasks
from frontend.config.model import ModelSource
from frontend.config.workflow import Workflow
from frontend.failures import SHUTTING_DOWN, ClientError, Conflict, ModelNotFound, ServiceUnavailable
from frontend.models.adapters import RegisteredAdapter
from frontend.models.model import Kind, ServedModel, Services
from frontend.models.registrations import Registrations
from protocol.errors import shorten

logger = logging.getLogger(__name__)

_NAMES_IN_AN_ERROR = 20


class Registry:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._models: list[ServedModel] = []
        self._unlisted: set[ServedModel] = set()  # on their way in or out
        self.reloading = asyncio.Lock()  # a model takes twice its memory meanwhile, so they take turns
        self._drains = BackgroundTasks()
        self._turns: dict[str, Iterator[int]] = {}
        self.workflows: list[Workflow] = []  # their models are listed like any other
        path = services.config.settings.registrations_file
        self.registrations = Registrations(services.config.path(path) if path else None)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def add(self, source: ModelSource) -> ServedModel:
        self._check_free(source)
        self._models.append(model := ServedModel(source, self.services))
        self._turns.setdefault(source.name, itertools.count())
        return model

    def add_workflow(self, workflow: Workflow) -> list[ServedModel]:
        """All its models, or none."""
        for source in (workflow.source, *workflow.models.values()):
            self._check_free(source)
        self.workflows.append(workflow)
        return list(map(self.add, workflow.models.values()))

    def start(self, model: ServedModel, adapters: Sequence[RegisteredAdapter] = ()) -> asyncio.Task[None]:
        """Load it, and again whenever it needs a worker and its files have changed. The task raises LoadError."""

        def follow_files(_: object) -> None:
            if model.pool:
                model.pool.reload = partial(self._follow_files, model)

        (loading := model.start(adapters)).add_done_callback(follow_files)
        return loading

    async def remove(self, model: ServedModel) -> None:
        """New requests find it gone at once. Running ones finish."""
        if model not in self._models:
            return
        self._models.remove(model)
        self._unlisted.add(model)
        await model.stop(ServiceUnavailable(f"Model {model.name} was unregistered"), drains=True)
        self._unlisted.discard(model)

    def remove_later(self, model: ServedModel) -> None:
        self._drains.start(self.remove(model))

    async def remove_workflow(self, workflow: Workflow) -> None:
        self.workflows = [each for each in self.workflows if each is not workflow]
        await asyncio.gather(*map(self.remove, self.models_of(workflow)))

    def models_of(self, workflow: Workflow) -> list[ServedModel]:
        return [model for each in workflow.models.values() if (model := self._lookup(each.name, each.version))]

    def workflows_named(self, name: str, version: str | None) -> list[Workflow]:
        return [each for each in self.workflows if each.source.name == name and version in (None, each.source.version)]

    def members(self, name: str, version: str | None) -> list[ServedModel]:
        """As `versions`, but a workflow's name stands for all its models."""
        models = [model for workflow in self.workflows_named(name, version) for model in self.models_of(workflow)]
        return models or self.versions(name, version)

    def find_workflow(self, name: str | None, version: str | None) -> Workflow | None:
        """With no name, one that is all that the server started with."""
        if not name and self.workflows:
            owners = {model.source.workflow for model in self if model.source.is_startup}
            owners = owners or {model.source.workflow for model in self}
            name = owners.pop() if len(owners) == 1 else None
        return next(reversed(self.workflows_named(name, version)), None) if name else None

    async def reload(self, name: str, version: str | None) -> None:
        """Load the model's files anew and switch to them. If that fails, nothing changes."""
        async with self.reloading:
            old = self._lookup(name, version)
            if old is None or old.state == "PENDING":
                logger.warning("%s", problem := f"Model {name} {'is still loading' if old else 'was removed'}")
                raise Conflict(problem)
            await self._replace(old)

    async def stop(self) -> None:
        shutdown = ServiceUnavailable(SHUTTING_DOWN)
        await asyncio.gather(*(model.stop(shutdown) for model in (*self._models, *self._unlisted)))

    def matching(self, name: str, version: str | None = None) -> list[ServedModel]:
        """A model also answers to its `served_model_name` and its `model_id`."""
        named = (
            [model for model in self if model.name == name]
            or [model for model in self if model.aliases[0] == name]
            or [model for model in self if name in model.aliases or name in model.other_names]
        )
        return [model for model in named if version in (None, model.source.version)]

    def versions(self, name: str, version: str | None = None) -> list[ServedModel]:
        """At least one."""
        if found := self.matching(name, version):
            return found
        asked = shorten(name) + (f" version {shorten(version)}" if version else "")
        if named := self.matching(name):
            choices = f"Its versions are {_list([each.source.version for each in named if each.source.version])}"
        else:
            choices = f"This server has {_list([model.aliases[0] for model in self])}"
            if adapters := [adapter.name for model in self for adapter in model.adapters]:
                choices += f", and the adapters {_list(adapters)}"
        raise ModelNotFound(f"Model not found: {asked}. {choices}")

    def find(self, name: str | None, version: str | None = None, kinds: Sequence[Kind] = ()) -> ServedModel:
        """With no name, the only start-up model, of the first of `kinds` that the server has.

        With no version, those that can serve take turns.
        """
        if not name:
            of_kind = ([model for model in self if model.kind == kind] for kind in kinds)
            models = next(filter(None, of_kind), self._models)
            names = {model.name for model in models if model.source.is_startup} or {model.name for model in models}
            if len(names) != 1:
                raise ClientError(f"Name a model; this server has {_list(sorted(names))}")
            (name,) = names
        versions = self.versions(name, version)
        if len(versions) > 1:
            versions = [model for model in versions if model.can_serve] or versions
        return versions[next(self._turns[versions[0].name]) % len(versions)]

    def _check_free(self, source: ModelSource) -> None:
        taken = [model.source for model in self] + [workflow.source for workflow in self.workflows]
        if any((each.name, each.version) == (source.name, source.version) for each in taken):
            version = f" version {source.version}" if source.version else ""
            raise Conflict(f"Model {source.name}{version} is already registered")

    def _lookup(self, name: str, version: str | None) -> ServedModel | None:
        return next((model for model in self if (model.name, model.source.version) == (name, version)), None)

    async def _replace(self, old: ServedModel) -> None:
        logger.info("Reloading %s", old.name)
        self._unlisted.add(new := ServedModel(old.source, self.services))
        try:
            self.start(new, old.adapters)
            await new.loaded()
            if old not in self._models:
                raise Conflict(f"Model {old.name} was removed")
        except BaseException as error:
            logger.error("%s was not reloaded. %s", old.name, str(error) or "The reload was cancelled")
            await new.stop(ServiceUnavailable("The reload failed"))
            raise
        finally:
            self._unlisted.discard(new)
        self._models[self._models.index(old)] = new
        self._unlisted.add(old)
        self._drains.start(self._stop_when_idle(old))
        logger.info("Reloaded %s", old.name)

    async def _follow_files(self, model: ServedModel) -> None:
        """Several of its workers may ask, and the first does it for all. `/ping` keeps why an earlier try failed."""
        if model.pool and not model.last_crash.startswith(cause := model.pool.changed_files):
            model.last_crash = f"{cause}, so it is being reloaded"
        async with self.reloading:
            if model in self._models:
                await self._replace(model)

    async def _stop_when_idle(self, model: ServedModel) -> None:
        if pool := model.pool:
            while not pool.is_idle:
                await pool.dispatcher.until(lambda: pool.is_idle or (pool.is_stranded and pool.dispatcher.waiting))
                successor = self._lookup(model.name, model.source.version)
                pool.hand_over(successor.pool if successor and successor.state == "READY" else None)
        await model.stop(ServiceUnavailable(f"Model {model.name} was reloaded"))
        self._unlisted.discard(model)


def _list(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_IN_AN_ERROR
    listed = ", ".join(shorten(name, 256) for name in distinct[:_NAMES_IN_AN_ERROR])
    return f"{listed} and {more} more" if more > 0 else listed or "none"
