"""The one loop that drives the engine: collect a step, start new requests, launch the next step, write the replies.

The frontend's rolling batch calls `step` once for each of its own. Other callers leave that to a `LoopThread`.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from djl_python.engine.errors import DeviceLost
from djl_python.errors import explain
from djl_python.serving.preparation import Parsed, Preparer, Started, Waiting
from djl_python.serving.replies import Item, failed_item, unfinished
from djl_python.serving.timed_executor import ThreadsStuck
from protocol.wire.journal import Journal

# How long a step waits for new requests to be parsed. A slower parse joins a later step.
_PARSE_WAIT_WHILE_BUSY = 0.002
_PARSE_WAIT_WHILE_IDLE = 0.02
_SECONDS_TO_START = 0.05  # for all of a step's newcomers; the rest start in the next


@dataclass(eq=False)
class OpenRequest:
    awaited: Future[Any]  # what `preparation` needs before it can go on
    preparation: Waiting[Started | Item]
    is_paused: bool = False
    started: Started | None = None
    interim: Item | None = None  # from `preparation`, for this step's reply
    ending: Item | None = None  # the last item, if it does not come from the engine
    long_ending: Future[Item] | None = None  # the last item, while a thread formats it


class EngineLoop:
    def __init__(self, preparer: Preparer, on_fatal: Callable[[], None] = lambda: None) -> None:
        """`on_fatal` is called while an error is handled that only a new process can mend."""
        self.generator, self._preparer, self._on_fatal = preparer.generator, preparer, on_fatal
        self.requests: list[OpenRequest] = []  # by position
        self._newcomers: list[Parsed] = []

    def add(self, parsed: Parsed, journal: Journal | None = None) -> OpenRequest:
        self.requests.append(request := OpenRequest(parsed, self._preparer.prepare(parsed, journal)))
        self._newcomers.append(parsed)
        return request

    def cancel(self, request: OpenRequest, sequence: int | None = None) -> None:
        """End a request, or one of its sequences. It keeps its position until the next step has given its last item."""
        if sequence is None:
            request.ending = {"data": "", "last": True}
            request.awaited.cancel()
            request.preparation.close()
        if request.started:
            self.generator.cancel(request.started.generation, sequence)

    def step(self) -> list[Item]:
        """Return an item for each position. Those marked last are dropped."""
        newcomers, self._newcomers = self._newcomers, []
        try:
            self.generator.collect()
            self._preparer.fail_overdue()
        except (DeviceLost, ThreadsStuck):
            self._on_fatal()
            raise
        self._start_prepared(newcomers)
        for request in self.requests:
            if request.started:
                request.started.generation.set_paused(request.is_paused)
        # The next step computes while this one's reply is formatted and travels.
        self.generator.engine.launch()
        items = list(map(self._write, self.requests))
        self.requests = unfinished(self.requests, items)
        if not self.requests:
            self.generator.collect()  # no later step may come to free what a failed formatter left in flight
        return items

    def reset(self) -> None:
        while self.requests:
            self.cancel(self.requests.pop())
        # A step still in flight belongs to the discarded requests, and so does its failure.
        with contextlib.suppress(Exception):
            self.generator.collect()

    def _start_prepared(self, newcomers: list[Parsed]) -> None:
        is_idle = self.generator.engine.is_idle
        timeout = _PARSE_WAIT_WHILE_IDLE if is_idle else _PARSE_WAIT_WHILE_BUSY
        if is_idle or newcomers:
            wait(newcomers or [request.awaited for request in self.requests if not request.awaited.done()], timeout)
        deadline = time.monotonic() + _SECONDS_TO_START
        for request in [each for each in self.requests if not (each.started or each.ending)]:
            if time.monotonic() > deadline:
                break
            try:
                while request.awaited.done() and not request.interim:
                    if isinstance(news := next(request.preparation), Future):
                        request.awaited = news
                        wait([news], timeout)
                    else:
                        request.interim = news
            except StopIteration as prepared:
                is_started = isinstance(prepared.value, Started)
                request.started, request.ending = (prepared.value, None) if is_started else (None, prepared.value)

    def _write(self, request: OpenRequest) -> Item:
        if request.ending or not request.started:
            interim, request.interim = request.interim, None
            return request.ending or interim or {"data": "", "last": False}
        writer, generation = request.started
        if generation.error:
            return failed_item(generation.error)
        if not (request.long_ending or generation.unfinished) and writer.is_slow_to_end:
            request.awaited = request.long_ending = self._preparer.parsers.submit(partial(_take_item, request.started))
        if ending := request.long_ending:
            if not ending.done():
                return {"data": "", "last": False}
            return failed_item(explain(error)) if (error := ending.exception()) else ending.result()
        if "error" in (item := _take_item(request.started)):
            self.cancel(request)
        return item


def _take_item(started: Started) -> Item:
    writer, generation = started
    events = generation.take_events()
    item: Item = writer.write(events) if events else {"data": ""}
    if "error" in item:
        return item
    if events and not generation.unfinished:
        item["finish_reason"] = events[-1].finish_reason or ""
    if generation.cached_tokens:
        item["cached_tokens"], generation.cached_tokens = generation.cached_tokens, 0
    if generation.logits:  # kept only for a caller in this process
        item["logits"], generation.logits = generation.logits, []
    return item | {"last": not generation.unfinished, "tokens": sum(not event.in_prompt for event in events)}
