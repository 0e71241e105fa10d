"""A thread that steps the engine's loop while any request is open, for async handlers and the in-process pipeline.

Callers on any thread share its batch, and Ctrl-C never lands inside a step.
"""

import queue
import threading
from collections.abc import Callable
from functools import partial

from djl_python.serving.loop import EngineLoop, OpenRequest
from djl_python.serving.preparation import Parsed
from djl_python.serving.replies import Item

# Gets each of a request's items that has news, or the error that ended it. It is called on the loop's thread.
Listener = Callable[[Item | Exception], None]


class LoopThread:
    def __init__(self, loop: EngineLoop) -> None:
        self.loop = loop
        self._open: dict[Listener, OpenRequest] = {}  # in the order of their positions
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._closing = threading.RLock()  # no request may follow the last command
        self.thread = threading.Thread(target=self._run, name="engine loop", daemon=True)
        self.thread.start()

    def submit(self, requests: dict[Listener, Parsed]) -> None:
        with self._closing:
            if self._is_closed:
                raise RuntimeError("The engine is closed")
            self._commands.put(lambda: self._open.update({key: self.loop.add(each) for key, each in requests.items()}))

    def cancel(self, listener: Listener, sequence: int | None = None) -> None:
        self._commands.put(partial(self._cancel, listener, sequence))

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._commands.put(None)

    def _run(self) -> None:
        while self._run_commands():
            try:
                for listener, item in zip(list(self._open), self.loop.step(), strict=True):
                    if item["last"]:
                        del self._open[listener]
                    if item["last"] or item["data"] or item.get("events"):
                        listener(item)
            except Exception as error:
                self._fail_all(error)
        self._fail_all(RuntimeError("The engine was closed"))
        self.loop.generator.engine.close()

    def _run_commands(self) -> bool:
        """Sleeps on the queue while there is nothing to compute. Returns False once closed."""
        while not (self._open and self._commands.empty()):
            if not (command := self._commands.get()):
                return False
            command()
        return True

    def _cancel(self, listener: Listener, sequence: int | None) -> None:
        if request := self._open.get(listener):
            self.loop.cancel(request, sequence)

    def _fail_all(self, error: Exception) -> None:
        self.loop.reset()
        while self._open:
            self._open.popitem()[0](error)
