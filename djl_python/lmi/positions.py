"""The requests of a rolling batch as the engine serves them. A request's position is its only identity."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from djl_python.input_parser import describe_parse_error
from djl_python.lmi.parsers import Parsers
from djl_python.lmi.replies import Replier, TypedReplier
from djl_python.rolling_batch.rolling_batch import Item, failed_item, unfinished
from djl_python.text.generator import Generation, Generator
from djl_python.text.grammars import Matcher
from protocol.errors import InvalidRequest
from protocol.journal import Journal
from protocol.settings import Options

# How long a step waits for new requests to be parsed. A slower parse joins a later step.
_PARSE_WAIT_WHILE_BUSY = 0.002
_PARSE_WAIT_WHILE_IDLE = 0.02

# A parsed request either needs the engine, or is its own answer.
Parsed = Future[Replier | Item]


@dataclass
class _Position:
    parsed: Parsed
    journal: Journal | None  # what it has delivered elsewhere; None if the frontend keeps no journal
    compiled: Future[Matcher] | None = None  # its grammar
    started: tuple[Replier, Generation] | None = None
    ending: Item | None = None  # the last item, if it does not come from the engine


class Positions:
    def __init__(self, generator: Generator, options: Options) -> None:
        self.parsers = Parsers(options.predict_timeout, "option.predict_timeout")
        self._compilers = Parsers(options.grammar_timeout, "option.grammar_timeout")
        self._generator = generator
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
        self._positions += [_Position(each, journals.get(index)) for index, each in enumerate(newcomers, len(self))]
        for index in cancelled:
            self._end(self._positions[index], {"data": "", "last": True})
        self._generator.collect()
        self._start_parsed(newcomers)
        for index, position in enumerate(self._positions):
            if position.started:
                position.started[1].set_paused(index in paused)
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
        for threads in (self.parsers, self._compilers):
            threads.fail_overdue()
        is_idle = self._generator.engine.is_idle
        patience = _PARSE_WAIT_WHILE_IDLE if is_idle else _PARSE_WAIT_WHILE_BUSY
        if is_idle or newcomers:
            pending: list[Future[Any]] = [position.compiled or position.parsed for position in unstarted]
            wait(newcomers or pending, patience)
        for position in unstarted:
            try:
                if position.parsed.done():
                    self._start_if_compiled(position, position.parsed.result(), patience)
            except Exception as error:
                self._end(position, _refusal(position, error))

    def _start_if_compiled(self, position: _Position, parsed: Replier | Item, patience: float) -> None:
        if isinstance(parsed, dict):
            position.ending = parsed
            return
        if position.journal and not position.compiled:
            parsed.keep_journal(position.journal.memo)
        if (grammar := parsed.request.grammar) and not position.compiled:
            position.compiled = self._compilers.submit(
                partial(self._generator.grammars.compile, grammar, parsed.request.sequences)
            )
            wait([position.compiled], patience)
        if position.compiled and not position.compiled.done():
            return
        constraint = position.compiled.result() if position.compiled else None
        delivered, position.journal = position.journal.read_events() if position.journal else [], None
        position.started = parsed, self._generator.start(parsed.request, constraint, delivered)
        # A formatter's state follows from the tokens that it has seen. The client already has this output.
        if delivered and "error" in (item := parsed.render(delivered)):
            self._end(position, item)

    def _end(self, position: _Position, ending: Item) -> Item:
        position.ending = ending
        (position.compiled or position.parsed).cancel()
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


def _refusal(position: _Position, error: Exception) -> Item:
    """For a typed request, bad input is 400 and begins with its field. LMI's is 424."""
    replier = position.parsed.result() if position.compiled else None
    if isinstance(error, TimeoutError) and replier and not isinstance(replier, dict) and replier.request.grammar:
        error = InvalidRequest(replier.request.grammar.field, f"cannot be compiled: {error}")
    if isinstance(replier, TypedReplier) and isinstance(error, InvalidRequest):
        return failed_item(str(error), 400)
    return failed_item(describe_parse_error(error))
