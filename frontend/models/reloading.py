"""What sets off a reload, besides the management route: SIGHUP, and with `--reload` a change to a model's files."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

from frontend.config.model import ModelSource
from frontend.config.urls import local_path
from frontend.failures import Failure
from frontend.models.registry import Registry
from protocol.errors import LoadError

_SECONDS_BETWEEN_LOOKS = 0.3


async def reload_each(registry: Registry, sources: Iterable[ModelSource]) -> None:
    for source in sources:
        with contextlib.suppress(LoadError, Failure):  # the registry has logged it
            await registry.reload(source.name, source.version)


class FileWatcher:
    """It polls, since change events do not cross the mounts of containers and virtual machines."""

    def __init__(self, sources: list[ModelSource]) -> None:
        """Make it before the first load, so that no edit goes unseen."""
        self._folders = [(each, path) for each in sources if (path := local_path(each.url)) and path.is_dir()]
        self._loaded = self._look()

    async def run(self, registry: Registry) -> None:
        seen = self._loaded
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            before, seen = seen, self._look()
            if seen == before:  # else an editor may still be writing
                states = zip(self._folders, self._loaded, seen, strict=True)
                changed, self._loaded = [source for (source, _), old, new in states if old != new], seen
                await reload_each(registry, changed)

    def _look(self) -> list[dict[Path, tuple[int, ...]]]:
        return [_stamps([folder / "serving.properties", *folder.glob("[!.]*.py")]) for _, folder in self._folders]


def _stamps(paths: list[Path]) -> dict[Path, tuple[int, ...]]:
    stamps: dict[Path, tuple[int, ...]] = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps
