"""The frontend's end of the socket to one worker."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import zmq

from frontend.failures import WorkerLost
from protocol.errors import ProtocolError
from protocol.wire import messages
from protocol.wire.messages import Abandon, Hello, Message, Progress, Reply

_MESSAGES_PER_TURN = 64  # then other tasks get the event loop
_GREETING_ID = 0  # a worker's hello is filed as the answer to this call


class WorkerLink:
    def __init__(self, endpoint: str, socket: zmq.Socket[bytes] | None = None) -> None:
        self._socket: zmq.Socket[bytes] = socket or zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.bind(endpoint)
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._ids = itertools.count(_GREETING_ID)
        self._inboxes: dict[int, asyncio.Queue[Message | WorkerLost]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._drain)
        self.lost: asyncio.Future[WorkerLost] = self._loop.create_future()
        self.greeting = self.open_call()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(WorkerLost("The worker was stopped"))

    def open_call(self) -> "OpenCall":
        call_id = next(self._ids)
        inbox = self._inboxes.setdefault(call_id, asyncio.Queue())
        if self.lost.done():
            inbox.put_nowait(self.lost.result())
        return OpenCall(self, call_id, inbox)

    def close_call(self, call_id: int) -> None:
        del self._inboxes[call_id]

    def send(self, message: Message) -> None:
        if self.lost.done():
            return
        try:
            self._socket.send(messages.encode(message), zmq.NOBLOCK, copy=False)
        except zmq.Again:
            self.close(WorkerLost("The worker closed its connection"))
        else:
            # The descriptor signals edges only, and a send can swallow one.
            self._loop.call_soon(self._drain)

    def close(self, cause: WorkerLost) -> None:
        """Fail every open call, and each later one."""
        if not self.lost.done():
            self.lost.set_result(cause)
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            for inbox in self._inboxes.values():
                inbox.put_nowait(cause)

    def _drain(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if self.lost.done():
                return
            try:
                message = messages.decode(self._socket.recv(zmq.NOBLOCK))
            except zmq.Again:
                return
            except ProtocolError as error:
                self.close(WorkerLost(f"The worker sent a {error}"))
                return
            # A late reply finds no inbox.
            if inbox := self._inboxes.get(_GREETING_ID if isinstance(message, Hello) else message.id):
                inbox.put_nowait(message)
        self._loop.call_soon(self._drain)


class OpenCall(AbstractContextManager["OpenCall"]):
    def __init__(self, link: WorkerLink, call_id: int, inbox: asyncio.Queue[Message | WorkerLost]) -> None:
        self.id = call_id
        self._link = link
        self._inbox = inbox

    def __exit__(self, *_: object) -> None:
        self._link.close_call(self.id)

    async def next_message(self, timeout: float | None, on_progress: Callable[[str], None] | None = None) -> Message:
        """Raises TimeoutError after `timeout` seconds with no sign of life."""
        while True:
            async with asyncio.timeout(timeout):
                message = await self._inbox.get()
            if isinstance(message, WorkerLost):
                raise message
            if not isinstance(message, Progress):
                return message
            if on_progress and message.text:
                on_progress(message.text)

    async def next_reply(self, timeout: float | None) -> Reply:
        try:
            message = await self.next_message(timeout)
        except TimeoutError:
            limit = f"{timeout:g} s (option.hang_timeout, else option.predict_timeout)"
            raise WorkerLost(f"The worker made no progress for {limit}") from None
        if not isinstance(message, Reply):
            raise WorkerLost(f"The worker answered a call with a {message.type} message")
        return message

    def abandon(self) -> None:
        self._link.send(Abandon(id=self.id))
