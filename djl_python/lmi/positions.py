"""The requests of a rolling batch as the engine serves them. A request's position is its only identity."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from djl_python.engine.runners.base import DeviceLost
from djl_python.errors import explain
from djl_python.lmi.parsers import ThreadsStuck
from djl_python.lmi.preparation import Parsed, Preparer, Started, Waiting
from djl_python.rolling_batch.rolling_batch import Item, failed_item, unfinished
from djl_python.text.generator import Generator
from protocol.journal import Journal

logger = logging.getLogger(__name__)

# How long a step waits for new requests to be parsed. A slower parse joins a later step.
_PARSE_WAIT_WHILE_BUSY = 0.002
_PARSE_WAIT_WHILE_IDLE = 0.02
_SECONDS_TO_START = 0.05  # for all of a step's newcomers; the rest start in the next


@dataclass
class _Position:
    awaited: Future[Any]  # what `preparation` needs before it can go on
    preparation: Waiting[Started | Item]
    started: Started | None = None
    ending: Item | None = None  # the last item, if it does not come from the engine
    long_ending: Future[Item] | None = None  # the last item, while a thread formats it


class Positions:
    def __init__(self, generator: Generator, preparer: Preparer) -> None:
        self._generator = generator
        self._preparer = preparer
        self._positions: list[_Position] = []

    def __len__(self) -> int:
        return len(self._positions)

    def advance(
        self,
        newcomers: list[Parsed],
        cancelled: Iterable[int] = (),
        paused: Collection[int] = (),
        journals: Mapping[int, Journal] = {},
    ) -> list[Item]:
        """Take one step, and return an item for each position. Those marked last are dropped."""
        self._positions += [
            _Position(each, self._preparer.prepare(each, journals.get(index)))
            for index, each in enumerate(newcomers, len(self))
        ]
        for index in cancelled:
            self._end(self._positions[index], {"data": "", "last": True})
        try:
            self._generator.collect()
            self._preparer.fail_overdue()
        except (DeviceLost, ThreadsStuck):
            logger.exception("This worker ends, so that another can take its place")
            os._exit(1)
        self._start_prepared(newcomers)
        for index, position in enumerate(self._positions):
            if position.started:
                position.started.generation.set_paused(index in paused)
        # The next step computes while this one's reply is formatted and travels.
        self._generator.engine.launch()

        items = list(map(self._render, self._positions))
        self._positions = unfinished(self._positions, items)
        if not self._positions:
            self._generator.collect()  # no later step may come to free what a failed formatter left in flight
        return items

    def reset(self) -> None:
        while self._positions:
            self._end(self._positions.pop(), {})
        # A step still in flight belongs to the discarded requests, and so does its failure.
        with contextlib.suppress(Exception):
            self._generator.collect()

    def _start_prepared(self, newcomers: list[Parsed]) -> None:
        unstarted = [position for position in self._positions if not (position.started or position.ending)]
        is_idle = self._generator.engine.is_idle
        patience = _PARSE_WAIT_WHILE_IDLE if is_idle else _PARSE_WAIT_WHILE_BUSY
        if is_idle or newcomers:
            wait(
                newcomers or [position.awaited for position in self._positions if not position.awaited.done()], patience
            )
        deadline = time.monotonic() + _SECONDS_TO_START
        for position in unstarted:
            if time.monotonic() > deadline:
                break
            try:
                while position.awaited.done():
                    position.awaited = next(position.preparation)
                    wait([position.awaited], patience)
            except StopIteration as prepared:
                position.started, position.ending = (
                    (prepared.value, None) if isinstance(prepared.value, Started) else (None, prepared.value)
                )

    def _end(self, position: _Position, ending: Item) -> Item:
        position.ending = ending
        position.awaited.cancel()
        if position.started:
            self._generator.cancel(position.started.generation)
        return ending

    def _render(self, position: _Position) -> Item:
        if position.ending or not position.started:
            return position.ending or {"data": "", "last": False}
        replier, generation = position.started
        if generation.error:
            return failed_item(generation.error)
        if not (position.long_ending or generation.unfinished) and replier.is_slow_to_end:
            position.awaited = position.long_ending = self._preparer.parsers.submit(
                partial(_take_item, position.started)
            )
        if ending := position.long_ending:
            if not ending.done():
                return {"data": "", "last": False}
            return failed_item(explain(error)) if (error := ending.exception()) else ending.result()
        item = _take_item(position.started)
        return self._end(position, item) if "error" in item else item


def _take_item(started: Started) -> Item:
    replier, generation = started
    events = generation.take_events()
    item = replier.render(events) if events else {"data": ""}
    if "error" in item:
        return item
    return item | {"last": not generation.unfinished, "tokens": sum(not event.in_prompt for event in events)}
