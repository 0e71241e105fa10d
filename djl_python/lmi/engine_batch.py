"""Answer the frontend's rolling steps from the engine. A request's position is its only identity."""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from djl_python.inputs import Input
from djl_python.lmi.replies import Replier, TypedReplier
from djl_python.outputs import Output
from djl_python.text.generator import Generation, Generator
from protocol import batch
from protocol.generation import GenerationRequest

logger = logging.getLogger(__name__)

# How long a step waits for new requests to be parsed. A slower parse joins a later step.
_PARSE_WAIT_WHILE_BUSY = 0.002
_PARSE_WAIT_WHILE_IDLE = 0.02


@dataclass
class _Position:
    parsed: Future[Replier]
    generation: Generation | None = None
    error: str | None = None
    is_cancelled: bool = False


class EngineBatch:
    def __init__(self, generator: Generator, parse: Callable[[Input], Replier]) -> None:
        self._generator = generator
        self._parse = parse
        self._parsers = ThreadPoolExecutor(2, "parse")
        self._positions: list[_Position] = []

    def step(self, inputs: Input) -> Output:
        if inputs.properties.get(batch.RESET) == "true":
            self.reset()
        newcomers = self._read_newcomers(inputs)
        self._positions += newcomers
        for index in batch.split_positions(inputs.properties.get(batch.CANCELLED)):
            self._cancel(self._positions[index])

        self._generator.collect()
        self._start_parsed(newcomers)
        # The next step computes while this one's reply travels.
        self._generator.engine.launch()
        return self._reply()

    def reset(self) -> None:
        while self._positions:
            self._cancel(self._positions.pop())
        # A step still in flight belongs to the discarded requests, and so does its failure.
        with contextlib.suppress(Exception):
            self._generator.collect()

    def _read_newcomers(self, inputs: Input) -> list[_Position]:
        known = len(self._positions)
        if inputs.get_batch_size() == known:
            return []
        typed = batch.split_positions(inputs.properties.get(batch.TYPED))
        return [
            _Position(_read_typed(item) if index in typed else self._parsers.submit(self._parse, item))
            for index, item in enumerate(inputs.get_batches()[known:], start=known)
        ]

    def _start_parsed(self, newcomers: list[_Position]) -> None:
        unstarted = [position for position in self._positions if not (position.generation or position.is_cancelled)]
        if self._generator.engine.is_idle:
            wait([position.parsed for position in newcomers or unstarted], _PARSE_WAIT_WHILE_IDLE)
        elif newcomers:
            wait([position.parsed for position in newcomers], _PARSE_WAIT_WHILE_BUSY)
        for position in unstarted:
            if position.parsed.done():
                try:
                    position.generation = self._generator.start(position.parsed.result().request)
                except Exception as error:
                    position.error = f"Input Parsing failed. {error}"

    def _cancel(self, position: _Position) -> None:
        position.is_cancelled = True
        position.parsed.cancel()
        if position.generation:
            self._generator.cancel(position.generation)

    def _reply(self) -> Output:
        output, remaining = Output(), []
        for index, position in enumerate(self._positions):
            item = {"data": "", "last": position.is_cancelled} | self._render(position)
            if item["data"] and (content_type := position.parsed.result().content_type):
                output.add_property(batch.reply_header_key(index, "Content-Type"), content_type)
            output.add(Output.binary_encode(item), "data", index)
            if not item["last"]:
                remaining.append(position)
        self._positions = remaining
        return output

    def _render(self, position: _Position) -> dict[str, object]:
        generation = position.generation
        if error := position.error or (generation and generation.error):
            return {"code": 424, "error": error, "last": True}
        if position.is_cancelled or not (generation and generation.events):
            return {}
        return position.parsed.result().render(generation.take_events()) | {"last": not generation.unfinished}


def _read_typed(item: Input) -> Future[Replier]:
    """A typed request needs no tokenising, so it skips the parsing threads and keeps its place in line."""
    parsed: Future[Replier] = Future()
    try:
        parsed.set_result(TypedReplier(GenerationRequest.decode(item.get_as_bytes())))
    except ValueError as error:
        parsed.set_exception(error)
    return parsed
