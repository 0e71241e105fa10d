"""Run each batch's lines as requests of its key, in the lane that gives way to all others."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.types import ASGIApp

from frontend.api.answering import Json
from frontend.api.batches.lines import BadLine, BatchLine, read_lines
from frontend.api.batches.store import BatchStore
from frontend.config.server import ServerSettings
from frontend.failures import Conflict
from frontend.http.framing import dump
from frontend.http.inner_requests import call_application
from frontend.http.middleware import OWN_REQUEST

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LINES_AT_ONCE = 16
_WINDOW_SECONDS = 24 * 3600
_TRY_AGAIN = 429, 503
_ENDING_AFTER = {"cancelling": "cancelled", "finalizing": "completed"}
_ENDED = "completed", "failed", "expired", "cancelled"


class Batches:
    """A key's batches run one after another."""

    def __init__(self, folder: Path, settings: ServerSettings) -> None:
        self.store, self._settings = BatchStore(folder, int(settings.batch_dir_gb * 1e9)), settings
        self._thread = ThreadPoolExecutor(1, "batches")
        self._running: dict[str, tuple[Json, asyncio.Task[None]]] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """One of the store's. It is done even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(function, *arguments)))

    async def resume(self, app: ASGIApp) -> None:
        self._app = app
        for tenant, batch in await self.call(self.store.list_batches):
            if batch["status"] not in _ENDED:
                self._start(tenant, batch)

    async def stop(self) -> None:
        """Lines that were under way run again after the next start."""
        tasks = [task for _, task in self._running.values() if task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)
        self._running.clear()

    async def create(self, tenant: str, file: Json, asked: Json) -> Json:
        """The lines are copied, so the file may be deleted afterwards."""
        await self.call(self.store.check_room, tenant, file["bytes"])
        now, counts = int(time.time()), {"total": 0, "completed": 0, "failed": 0}
        batch = asked | dict.fromkeys(("errors", "output_file_id", "error_file_id"))
        batch |= {"id": f"batch_{secrets.token_hex(16)}", "object": "batch", "request_counts": counts}
        batch |= {"created_at": now, "expires_at": now + _WINDOW_SECONDS}
        lines = read_lines(self.store.path_of(file), asked["endpoint"], self._settings)
        try:
            await self.call(self.store.save, tenant, started := batch | _reaching("in_progress"), lines)
        except BadLine as fault:
            batch |= _reaching("failed") | {"errors": {"object": "list", "data": [fault.described]}}
            await self.call(self.store.save, tenant, batch)
            return batch
        self._start(tenant, started)
        return started

    async def cancel(self, tenant: str, batch: Json) -> Json:
        if batch["id"] not in self._running:
            if batch["status"] != "cancelled":
                raise Conflict(f"The batch is {batch['status']}, and cannot be cancelled")
            return batch
        batch, task = self._running[batch["id"]]
        if batch["status"] == "in_progress":
            batch |= _reaching("cancelling")
            task.cancel()
            self._start(tenant, batch)
        return dict(batch)

    def _start(self, tenant: str, batch: Json) -> None:
        self._running[batch["id"]] = batch, asyncio.create_task(self._run(tenant, batch))

    async def _run(self, tenant: str, batch: Json) -> None:
        try:
            ending = _ENDING_AFTER.get(batch["status"]) or await self._answer_all(tenant, batch)
            if ending == "completed":
                batch |= _reaching("finalizing")
            await self.call(self.store.save, tenant, batch)
            await self.call(self.store.finish, tenant, batch, _reaching(ending))
            del self._running[batch["id"]]
        except Exception:
            logger.exception("The batch %s has stopped, and goes on at the next start", batch["id"])

    async def _answer_all(self, tenant: str, batch: Json) -> str:
        places, number = asyncio.Semaphore(_LINES_AT_ONCE), 0
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(batch["expires_at"] - time.time()),
                self._turns[tenant],
                asyncio.TaskGroup() as group,
            ):
                while lines := await self.call(self.store.next_lines, batch, number, _LINES_AT_ONCE):
                    number = lines[-1].number
                    for line in lines:
                        await places.acquire()
                        group.create_task(self._answer(tenant, batch, line)).add_done_callback(
                            lambda _: places.release()
                        )
            return "completed"
        return "expired"

    async def _answer(self, tenant: str, batch: Json, line: BatchLine) -> None:
        name = f"{batch['id']}-{line.number}"
        headers = [("content-type", b"application/json"), (self._settings.request_id_header_key, name.encode())]
        while True:
            messages = call_application(self._app, batch["endpoint"], headers, line.body, {OWN_REQUEST: tenant})
            head, *parts = [message async for message in messages]
            if head["status"] not in _TRY_AGAIN:
                break
            await asyncio.sleep(int(dict(head["headers"]).get(b"retry-after", 1)))
        result = await asyncio.to_thread(_describe, name, line, head["status"], [part["body"] for part in parts])
        await self.call(self.store.add_result, tenant, batch, line.number, result, head["status"] >= 300)


def _describe(name: str, line: BatchLine, status: int, parts: list[bytes]) -> bytes:
    """A handler of the user's may answer with what is not JSON."""
    body: Any = b"".join(parts).decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        body = json.loads(body, parse_constant=lambda _: None)
    response = {"status_code": status, "request_id": name, "body": body}
    return dump({"id": name, "custom_id": line.custom_id, "response": response, "error": None})


def _reaching(status: str) -> Json:
    return {"status": status, f"{status}_at": int(time.time())}
