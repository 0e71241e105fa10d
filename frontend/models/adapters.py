"""A model's LoRA adapters. The list lives here, so that each worker that starts can be given all of it."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from frontend.failures import AdapterRefused, Conflict, Failure, ServiceUnavailable, WorkerLost
from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer
from frontend.workers.worker import Worker, error_text
from protocol.errors import LoadError, shorten
from protocol.wire.messages import (
    ADAPTER_DIGEST,
    ADAPTER_TEMPLATE,
    ADAPTER_TOKENIZER,
    HAS_FORMATTERS,
    FilesChanged,
    Reply,
)
from protocol.wire.model_info import ChatTemplate

logger = logging.getLogger(__name__)

_VERSIONS = itertools.count()


@dataclass(frozen=True)
class RegisteredAdapter:
    name: str
    src: str
    preload: bool = True
    pin: bool = False
    alias: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)  # the rest of the registration, for the handler
    is_bundled: bool = False  # it came from the model's `adapters/`
    # What the handler said that it brings.
    digest: str | None = None
    tokenizer: AdapterTokenizer | None = None
    chat_template: ChatTemplate | None = None
    has_formatters: bool = False


class AdapterRegistry:
    def __init__(self, model_folder: Path, timeout: float) -> None:
        self._model_folder = model_folder
        self._registered: dict[str, RegisteredAdapter] = {}
        self._workers: list[Worker] = []  # each has every adapter
        self._changing = asyncio.Lock()
        self._timeout = timeout

    def __iter__(self) -> Iterator[RegisteredAdapter]:
        return iter(self._registered.values())

    def __contains__(self, name: object) -> bool:
        return name in self._registered

    def get(self, name: str) -> RegisteredAdapter | None:
        return self._registered.get(name)

    def find(self, name: str) -> RegisteredAdapter:
        if not (adapter := self.get(name)):
            raise AdapterRefused(f"Adapter not found: {shorten(name)}", 404)
        return adapter

    async def register(self, adapter: RegisteredAdapter) -> None:
        async with self._changing:
            if adapter.name in self._registered:
                raise Conflict(f"Adapter {adapter.name} is already registered")
            await self._read("register_adapter", adapter)

    async def update(self, adapter: RegisteredAdapter) -> None:
        async with self._changing:
            self.find(adapter.name)
            await self._read("update_adapter", adapter)

    async def unregister(self, adapter: RegisteredAdapter) -> None:
        async with self._changing:
            self.find(adapter.name)
            await self._tell_all("unregister_adapter", adapter)
            del self._registered[adapter.name]

    @contextlib.asynccontextmanager
    async def serving(self, worker: Worker) -> AsyncIterator[None]:
        """Bring a new worker up to date, and keep it so. An adapter whose files are gone fails only its requests."""
        async with self._changing:
            for adapter in list(self):
                try:
                    await self._bring(worker, adapter)
                except WorkerLost as lost:
                    raise LoadError(f"{lost.message} while it registered the adapter {adapter.name!r}") from None
                except Failure as failure:
                    logger.error(
                        "Worker %s goes without the adapter %r: %r", worker.name, adapter.name, failure.message
                    )
            self._workers.append(worker)
        try:
            yield
        finally:
            self._workers.remove(worker)

    async def _bring(self, worker: Worker, adapter: RegisteredAdapter) -> None:
        """If its files have changed, all workers move to the new ones together."""
        try:
            await self._tell(worker, "register_adapter", adapter)
        except AdapterRefused as refusal:
            if refusal.status != FilesChanged.status or not adapter.digest:
                raise
            logger.warning("The files of the adapter %r have changed, so every worker reads them anew", adapter.name)
            if not self._workers:
                self._keep(adapter, await self._tell(worker, "register_adapter", replace(adapter, digest=None)))
                return
            try:
                await self._read("update_adapter", adapter)
            except WorkerLost as lost:  # not this one
                raise ServiceUnavailable(lost.message) from None
            await self._tell(worker, "register_adapter", self._registered[adapter.name])

    async def _read(self, function: str, adapter: RegisteredAdapter) -> None:
        """Have every worker take the files as they are now."""
        self._keep(adapter, await self._tell_all(function, replace(adapter, digest=None)))

    def _keep(self, adapter: RegisteredAdapter, reply: Reply) -> None:
        folder, template = reply.properties.get(ADAPTER_TOKENIZER), dict(reply.content).get(ADAPTER_TEMPLATE)
        digest, version = reply.properties.get(ADAPTER_DIGEST), next(_VERSIONS)
        self._registered[adapter.name] = replace(
            adapter,
            digest=digest,
            has_formatters=HAS_FORMATTERS in reply.properties,
            tokenizer=AdapterTokenizer(adapter.name, Path(folder), None, version, digest) if folder else None,
            chat_template=ChatTemplate.model_validate_json(template) if template else None,
        )

    async def _tell_all(self, function: str, adapter: RegisteredAdapter) -> Reply:
        """The first worker decides. One that then disagrees is replaced."""
        accepted = None
        for worker in list(self._workers):
            try:
                accepted = await self._tell(worker, function, adapter)
                adapter = replace(adapter, digest=accepted.properties.get(ADAPTER_DIGEST))
            except Failure as failure:
                if accepted or isinstance(failure, WorkerLost):
                    worker.give_up(WorkerLost(f"{function} failed: {failure.message}"))
                if not accepted:
                    raise
        if not accepted:
            raise ServiceUnavailable("No worker is up to take the change")
        return accepted

    async def _tell(self, worker: Worker, function: str, adapter: RegisteredAdapter) -> Reply:
        names = {
            "name": adapter.name,
            "alias": adapter.alias or adapter.name,
            "src": _moved(adapter.src, self._model_folder, worker.folder),
        } | ({ADAPTER_DIGEST: adapter.digest} if adapter.digest else {})
        fields = adapter.parameters | {"preload": str(adapter.preload).lower(), "pin": str(adapter.pin).lower()}
        content = [(name, value.encode()) for name, value in fields.items()]
        reply = await worker.call({"handler": function} | names, content, self._timeout)
        if reply.code >= 300:
            raise AdapterRefused(error_text(reply), reply.code)
        if folder := reply.properties.get(ADAPTER_TOKENIZER):
            reply.properties[ADAPTER_TOKENIZER] = _moved(folder, worker.folder, self._model_folder)
        return reply


def _moved(path: str, old: Path, new: Path) -> str:
    """A worker on another machine may have a copy of the model's folder."""
    return str(new / Path(path).relative_to(old)) if old != new and Path(path).is_relative_to(old) else path


def find_bundled(model_folder: Path) -> list[RegisteredAdapter]:
    folders = sorted(path for path in (model_folder / "adapters").glob("[!._]*") if path.is_dir())
    return [RegisteredAdapter(folder.name, str(folder), is_bundled=True) for folder in folders]
