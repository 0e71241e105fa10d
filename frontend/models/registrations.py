"""What was registered through the management routes, in the file that `registrations_file` names."""

import asyncio
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from frontend.config.model import ModelSource
from frontend.failures import Failure
from frontend.models.adapters import RegisteredAdapter
from frontend.models.model import ServedModel
from protocol.config.properties import Entry
from protocol.errors import LoadError
from protocol.json.schema import read_stored
from protocol.system.atomic import replace_file


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class StoredModel(_Record):
    """Or a workflow."""

    name: str
    version: str | None = None
    url: str
    keys: dict[str, str] = Field(default_factory=dict)

    def to_source(self) -> ModelSource:
        entries = {key: Entry(value, "the registration") for key, value in self.keys.items()}
        return ModelSource(self.url, self.name, self.version, entries, origin="registration")


class StoredAdapter(_Record):
    model_name: str
    model_version: str | None = None
    name: str
    src: str  # relative if it is in the model's folder, which for an archive is a new one at each start
    preload: bool = True
    pin: bool = False
    alias: str | None = None
    parameters: dict[str, str] = Field(default_factory=dict)

    def belongs_to(self, source: ModelSource) -> bool:
        return (self.model_name, self.model_version) == (source.name, source.version)

    def to_adapter(self, folder: Path) -> RegisteredAdapter:
        return RegisteredAdapter(self.name, str(folder / self.src), self.preload, self.pin, self.alias, self.parameters)


class _RegistrationsFile(_Record):
    format_version: Literal[1]
    models: list[StoredModel] = Field(default_factory=list)
    adapters: list[StoredAdapter] = Field(default_factory=list)


class Registrations:
    """An entry leaves only when it is unregistered, so one that fails to load at a start is not lost."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._writing = asyncio.Lock()
        self.stored = _RegistrationsFile(format_version=1)
        try:
            if path and path.exists():
                self.stored = read_stored(_RegistrationsFile, path)
            if path:
                _replace(path, self.stored)  # the operator learns now if it cannot be written
        except (OSError, ValueError) as error:
            raise LoadError(f"registrations_file: cannot use {path}: {error}") from None

    async def keep_model(self, source: ModelSource) -> None:
        if source.origin == "registration" and not source.workflow:
            keys = {key: entry.value for key, entry in source.overrides.items()}
            entry = StoredModel(name=source.name, version=source.version, url=source.url, keys=keys)
            self.stored.models = [*self._other_models(source), entry]
            await self._write()

    async def drop_model(self, source: ModelSource) -> None:
        """With its adapters."""
        self.stored.models = self._other_models(source)
        self.stored.adapters = [each for each in self.stored.adapters if not each.belongs_to(source)]
        await self._write()

    async def keep_adapter(self, model: ServedModel, adapter: RegisteredAdapter) -> None:
        src, folder = Path(adapter.src), model.ready_pool().folder
        entry = StoredAdapter(
            model_name=model.name,
            model_version=model.source.version,
            src=str(src.relative_to(folder) if src.is_relative_to(folder) else src),
            **{name: getattr(adapter, name) for name in ("name", "preload", "pin", "alias", "parameters")},
        )
        self.stored.adapters = [*self._other_adapters(model, adapter.name), entry]
        await self._write()

    async def drop_adapter(self, model: ServedModel, name: str) -> bool:
        """Whether it was there."""
        before, self.stored.adapters = self.stored.adapters, self._other_adapters(model, name)
        if was_there := len(before) > len(self.stored.adapters):
            await self._write()
        return was_there

    def _other_models(self, source: ModelSource) -> list[StoredModel]:
        return [each for each in self.stored.models if (each.name, each.version) != (source.name, source.version)]

    def _other_adapters(self, model: ServedModel, name: str) -> list[StoredAdapter]:
        return [each for each in self.stored.adapters if not (each.belongs_to(model.source) and each.name == name)]

    async def _write(self) -> None:
        if not self._path:
            return
        async with self._writing:
            try:
                await asyncio.to_thread(_replace, self._path, self.stored.model_copy())
            except OSError as error:
                raise Failure(f"The change was made, but will not outlive a restart: {error}") from None


def _replace(path: Path, stored: _RegistrationsFile) -> None:
    replace_file(path, [stored.model_dump_json(indent=2).encode(), b"\n"])
