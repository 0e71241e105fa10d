"""Our engine behind the async calling convention, for a `model.py` that answers some requests and leaves the rest.

With no such `model.py`, the worker takes this entry point to mean the rolling built-in handler, which is faster.
"""

import asyncio
import inspect
import secrets
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from djl_python.errors import explain
from djl_python.huggingface import HuggingFaceService
from djl_python.inputs import Input
from djl_python.lmi.preparation import Parsed
from djl_python.outputs import Output
from djl_python.rolling_batch.rolling_batch import Item, failed_item, unfinished

Inbox = asyncio.Queue[Item]


class _Stepper:
    """Does the frontend's part of the rolling batch: it steps while any request is open."""

    def __init__(self, service: HuggingFaceService) -> None:
        self._service = service
        self._arrivals: list[tuple[Parsed, Inbox]] = []
        self._abandoned: set[Inbox] = set()
        self._task: asyncio.Task[None] | None = None

    async def generate(self, inputs: Input) -> AsyncIterator[Output]:
        inputs.content.add("seed", str(secrets.randbits(31)).encode())
        parse = partial(self._service.parse_item, call_properties=inputs.properties)
        inbox = Inbox()
        self._arrivals.append((self._service.rolling_batch.parse_later(parse, inputs), inbox))
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._step_until_idle())
        item: Item = {"last": False}
        try:
            while not item["last"]:
                item = await inbox.get()
                output = Output()
                output.properties = item.pop("headers", {})
                if content_type := item.pop("content_type", None):
                    output.add_property("Content-Type", content_type)
                yield output.add(Output.binary_encode(item))
        finally:
            if not item["last"]:
                self._abandoned.add(inbox)

    async def _step_until_idle(self) -> None:
        positions = self._service.rolling_batch.positions
        inboxes: list[Inbox] = []
        while inboxes or self._arrivals:
            arrivals, self._arrivals, abandoned, self._abandoned = self._arrivals, [], self._abandoned, set()
            inboxes += [inbox for _, inbox in arrivals]
            cancelled = [index for index, inbox in enumerate(inboxes) if inbox in abandoned]
            try:
                items = await asyncio.to_thread(positions.advance, [parsed for parsed, _ in arrivals], cancelled)
            except Exception as error:
                items = [failed_item(explain(error)) for _ in inboxes]
                await asyncio.to_thread(positions.reset)
            for inbox, item in zip(inboxes, items, strict=True):
                if item["data"] or item["last"]:
                    inbox.put_nowait(dict(item))
            inboxes = unfinished(inboxes, items)


service = HuggingFaceService()
_stepper = _Stepper(service)
register_adapter, update_adapter = service.register_adapter, service.update_adapter
unregister_adapter = service.unregister_adapter


async def handle(inputs: Input) -> Any:
    if not service.initialized:
        service.initialize(inputs.get_properties() | {"rolling_batch": "auto"})
    users_handle = getattr(sys.modules.get("model"), "handle", None)
    is_entry_point = service.hf_configs.entry_point == __name__  # else `model.py` is the one calling us
    answer = users_handle(inputs) if users_handle and is_entry_point else None
    answer = await answer if inspect.isawaitable(answer) else answer
    return _stepper.generate(inputs) if answer is None and not inputs.is_empty() else answer
