"""The thread that owns the engine. Calls from any thread share its batch, and Ctrl-C never lands inside a step."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from djl_python.engine.kernels.memory import Floats
from djl_python.text.generator import Generation, Generator
from protocol.generation import GenerationRequest, TokenEvent


class Delivery(NamedTuple):
    order: "Order"
    events: list[TokenEvent]
    logits: list[Floats]  # if the request keeps them: a row for each event that has a logprob


Mailbox = queue.SimpleQueue[list[Delivery] | Exception]


@dataclass(eq=False)
class Order:
    """One prompt of a call."""

    request: GenerationRequest
    mailbox: Mailbox


class Driver:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._running: dict[Order, Generation] = {}
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_closed = False
        self._closing = threading.RLock()  # no order may follow the last command
        self._thread = threading.Thread(target=self._run, name="pipeline", daemon=True)
        self._thread.start()

    def start(self, orders: list[Order]) -> None:
        with self._closing:
            if self._is_closed:
                raise RuntimeError("The pipeline is closed")
            self._commands.put(partial(self._start, orders))

    def cancel(self, order: Order, sequence: int | None = None) -> None:
        self._commands.put(partial(self._cancel, order, sequence))

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._commands.put(None)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        while self._obey_commands():
            try:
                self._generator.engine.launch()
                self._generator.collect()
                self._generator.engine.launch()  # it computes while the callers read
            except Exception as error:
                self._fail_all(error)
            self._deliver()
        self._fail_all(RuntimeError("The pipeline was closed"))
        self._generator.engine.close()

    def _obey_commands(self) -> bool:
        """Sleeps on the queue while there is nothing to compute. Returns False once closed."""
        while self._generator.engine.is_idle or not self._commands.empty():
            if not (command := self._commands.get()):
                return False
            command()
        return True

    def _start(self, orders: list[Order]) -> None:
        for order in orders:
            try:
                self._running[order] = self._generator.start(order.request, None, [])
            except Exception as error:
                order.mailbox.put(error)

    def _cancel(self, order: Order, sequence: int | None) -> None:
        if generation := self._running.get(order):
            self._generator.cancel(generation, sequence)
            if not generation.unfinished:
                del self._running[order]

    def _deliver(self) -> None:
        """A call gets a step's tokens at once, so its thread wakes once."""
        mail: dict[Mailbox, list[Delivery]] = {}
        for order, generation in list(self._running.items()):
            if generation.error:
                order.mailbox.put(RuntimeError(generation.error))
            elif generation.events:
                logits, generation.logits = generation.logits, []
                mail.setdefault(order.mailbox, []).append(Delivery(order, generation.take_events(), logits))
            if not generation.unfinished:
                del self._running[order]
        for mailbox, deliveries in mail.items():
            mailbox.put(deliveries)

    def _fail_all(self, error: Exception) -> None:
        for order in list(self._running):
            order.mailbox.put(error)
            self._cancel(order, None)
