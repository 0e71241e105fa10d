"""Serve an `async def handle`: one task for each call, all at once."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator
from typing import Any

from djl_python.outputs import Output
from djl_python.worker.conversion import finalize, to_failure, to_input, to_reply
from djl_python.worker.handler import Handler
from djl_python.worker.link import FrontendLink
from protocol.errors import ProtocolError
from protocol.wire.batch import decode_item
from protocol.wire.messages import ASYNC_FAILURE, Abandon, Call, Progress, Reply


async def serve_concurrently(link: FrontendLink, handler: Handler) -> None:
    tasks: dict[int, asyncio.Task[None]] = {}
    loop = asyncio.get_running_loop()

    def send(reply: Reply | Progress) -> None:
        link.send(reply)
        loop.call_soon(read)  # the descriptor signals edges only, and a send can swallow one

    def forget(call_id: int) -> None:
        if tasks.pop(call_id).cancelled():
            send(Reply(id=call_id))

    async def answer(call: Call) -> None:
        async with contextlib.aclosing(_replies(handler, call)) as replies:
            async for reply in replies:
                send(reply)
                await asyncio.sleep(0)  # a generator that never waits must not starve the other calls

    def read() -> None:
        for message in link.receive_waiting():
            if isinstance(message, Call):
                tasks[message.id] = loop.create_task(answer(message))
                tasks[message.id].add_done_callback(lambda _, call_id=message.id: forget(call_id))  # type: ignore[misc]
            elif isinstance(message, Abandon) and message.id in tasks:
                tasks[message.id].cancel()

    loop.add_reader(link.fileno(), read)
    read()
    # A call that waits is not hung. An event loop that stops turning is.
    while handler.hang_timeout:
        await asyncio.sleep(handler.hang_timeout / 4)
        for call_id in tasks:
            send(Progress(id=call_id))
    await loop.create_future()


async def first_output(result: Any) -> Any:
    async with contextlib.aclosing(_outputs(result)) as outputs:
        return await anext(outputs, None)


async def _outputs(result: Any) -> AsyncGenerator[Any]:
    """A handler returns an Output, or an async generator of them."""
    result = await result if inspect.isawaitable(result) else result
    if not inspect.isasyncgen(result):
        yield result
        return
    async with contextlib.aclosing(result):
        async for output in result:
            yield output


async def _replies(handler: Handler, call: Call) -> AsyncGenerator[Reply]:
    inputs = to_input(call.properties | {"request_tracking_id": str(call.id)}, call.content)
    try:
        async with contextlib.aclosing(_outputs(handler(inputs))) as outputs:
            async for output in outputs:
                yield (reply := _unwrap(to_reply(call.id, output)))
                finalize(output)
                if reply.last:
                    return
        yield Reply(id=call.id)
    except Exception as error:
        yield to_failure(call.id, error, ASYNC_FAILURE)


def _unwrap(reply: Reply) -> Reply:
    """An async output holds one reply item. Any other body passes as it is."""
    try:
        item = decode_item(reply.body) if reply.code == 200 and reply.body.startswith(b"\0") else None
    except ProtocolError:
        item = None
    if item is None:
        return reply.model_copy(update={"last": reply.code != 200})
    if item.code:
        failure = Output(item.code).add_property("content-type", "application/json")
        return to_reply(reply.id, failure.add({"code": item.code, "error": item.error}))
    return reply.model_copy(update={"last": item.last, "content": [("data", item.data)]})
