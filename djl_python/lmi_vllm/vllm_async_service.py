"""Our engine behind the async calling convention, for a `model.py` that answers some requests and leaves the rest.

With no such `model.py`, the worker takes this entry point to mean the rolling built-in handler, which is faster.
"""

import asyncio
import contextlib
import functools
import inspect
import secrets
import sys
from collections.abc import AsyncIterator
from typing import Any

from djl_python.errors import explain
from djl_python.huggingface import HuggingFaceService
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.properties_manager.properties import Properties
from djl_python.serving.loop import EngineLoop
from djl_python.serving.loop_thread import LoopThread
from djl_python.serving.replies import Item, failed_item
from djl_python.utils import take_headers


class VLLMHandler:
    def __init__(self) -> None:
        self.service = HuggingFaceService()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.service, name)

    async def initialize(self, properties: dict[str, Any]) -> None:
        options = Properties.parse(properties | {"async_mode": True}, "option.")
        self.service.initialize(properties | {"rolling_batch": "auto", "async_replies": options.gives_async_replies})

    async def inference(self, inputs: Input) -> AsyncIterator[Output]:
        return _generate(self.service, inputs)


service = VLLMHandler()
register_adapter, update_adapter = service.register_adapter, service.update_adapter
unregister_adapter = service.unregister_adapter


async def handle(inputs: Input) -> Any:
    if not service.initialized:
        await service.initialize(inputs.get_properties())
    users_handle = getattr(sys.modules.get("model"), "handle", None)
    is_entry_point = service.hf_configs.entry_point == __name__  # else `model.py` is the one calling us
    answer = users_handle(inputs) if users_handle and is_entry_point else None
    answer = await answer if inspect.isawaitable(answer) else answer
    return await service.inference(inputs) if answer is None and not inputs.is_empty() else answer


@functools.cache
def _thread_for(loop: EngineLoop) -> LoopThread:
    return LoopThread(loop)


async def _generate(service: HuggingFaceService, inputs: Input) -> AsyncIterator[Output]:
    inbox, event_loop = asyncio.Queue[Item](), asyncio.get_running_loop()

    def listener(news: Item | Exception) -> None:
        item = failed_item(explain(news)) if isinstance(news, Exception) else news
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            event_loop.call_soon_threadsafe(inbox.put_nowait, item)

    inputs.content.add("seed", str(secrets.randbits(31)).encode())
    parse = functools.partial(service.parse_item, call_properties=inputs.properties)
    thread = _thread_for(service.rolling_batch.loop)
    thread.submit({listener: service.rolling_batch.parse_later(parse, inputs)})
    try:
        while True:
            item, output = await inbox.get(), Output()
            output.properties = take_headers(item)
            yield output.add(Output.binary_encode(item))
            if item["last"]:
                return
    finally:
        thread.cancel(listener)
