"""The requests of a rolling batch as the engine serves them. A request's position is its only identity."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass

from djl_python.input_parser import describe_parse_error
from djl_python.lmi.replies import Replier
from djl_python.rolling_batch.rolling_batch import Item, failed_item, unfinished
from djl_python.text.generator import Generation, Generator

# How long a step waits for new requests to be parsed. A slower parse joins a later step.
_PARSE_WAIT_WHILE_BUSY = 0.002
_PARSE_WAIT_WHILE_IDLE = 0.02

# A parsed request either needs the engine, or is its own answer.
Parsed = Future[Replier | Item]


@dataclass
class _Position:
    parsed: Parsed
    started: tuple[Replier, Generation] | None = None
    ending: Item | None = None  # the last item, if it does not come from the engine


class Positions:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._positions: list[_Position] = []

    def __len__(self) -> int:
        return len(self._positions)

    def advance(self, newcomers: list[Parsed], cancelled: Iterable[int] = ()) -> list[Item]:
        """Take one step, and return an item for each position. Those marked last are dropped."""
        self._positions += map(_Position, newcomers)
        for index in cancelled:
            self._end(self._positions[index], {"data": "", "last": True})
        self._generator.collect()
        self._start_parsed(newcomers)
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

    def _start_parsed(self, newcomers: list[Parsed]) -> None:
        unstarted = [position for position in self._positions if not (position.started or position.ending)]
        if self._generator.engine.is_idle:
            wait(newcomers or [position.parsed for position in unstarted], _PARSE_WAIT_WHILE_IDLE)
        elif newcomers:
            wait(newcomers, _PARSE_WAIT_WHILE_BUSY)
        for position in unstarted:
            if not position.parsed.done():
                continue
            try:
                parsed = position.parsed.result()
                if isinstance(parsed, dict):
                    position.ending = parsed
                else:
                    position.started = parsed, self._generator.start(parsed.request)
            except Exception as error:
                position.ending = failed_item(describe_parse_error(error))

    def _end(self, position: _Position, ending: Item) -> Item:
        position.ending = ending
        position.parsed.cancel()
        if position.started:
            self._generator.cancel(position.started[1])
        return ending

    def _render(self, position: _Position) -> Item:
        if position.ending or not position.started:
            return position.ending or {"data": "", "last": False}
        replier, generation = position.started
        if generation.error:
            return failed_item(generation.error)
        events = generation.take_events()
        item = replier.render(events) if events else {"data": ""}
        if "error" in item:
            return self._end(position, item)
        return item | {"last": not generation.unfinished, "tokens": sum(not event.in_prompt for event in events)}
