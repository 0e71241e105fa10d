"""Bring back what was registered before a restart. What fails is logged, and stops nothing else."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from frontend.config.model import ModelSource
from frontend.failures import Failure
from frontend.loading.workflows import fetch_workflow, is_workflow
from frontend.models.model import ServedModel
from frontend.models.registry import Registry
from protocol.errors import LoadError

logger = logging.getLogger(__name__)


async def restore(registry: Registry) -> None:
    """Once the start-up models serve. Their names win."""
    for model in list(registry):
        await _restore_adapters(registry, model)
    for entry in list(registry.registrations.stored.models):
        with _logging_failure(f"The model {entry.name!r}"):
            for model in await _add(registry, entry.to_source()):
                with _logging_failure(f"The model {model.name!r}"):
                    registry.start(model)
                    await model.loaded()
                    await _restore_adapters(registry, model)


async def _add(registry: Registry, source: ModelSource) -> list[ServedModel]:
    if is_workflow(source.url):
        return registry.add_workflow(await asyncio.to_thread(fetch_workflow, source))
    return [registry.add(source)]


async def _restore_adapters(registry: Registry, model: ServedModel) -> None:
    for entry in [each for each in registry.registrations.stored.adapters if each.belongs_to(model.source)]:
        with _logging_failure(f"The adapter {entry.name!r} of {model.name!r}"):
            if not model.takes_adapters:
                raise LoadError("the model takes no adapters")
            pool = model.ready_pool()
            adapter = entry.to_adapter(pool.folder)
            if bundled := pool.adapters.get(entry.name):
                await pool.adapters.update(dataclasses.replace(adapter, is_bundled=adapter.src == bundled.src))
            else:
                await pool.adapters.register(adapter)


@contextlib.contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (LoadError, Failure) as error:
        logger.error("%s was not restored, and stays in registrations_file: %s", what, error)
