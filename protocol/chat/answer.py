"""An answer as one stream of events, from which every dialect writes its reply. A whole reply is the events joined.

`Start` comes first. Each block then has an `Open`, its `Delta`s and a `Close`, and blocks never interleave. `End` comes
last. A request that fails has none, and its dialect writes the failure.
"""

import hashlib
from typing import Literal, NamedTuple

from protocol.chat.tool_parser import Piece, ToolParser
from protocol.chat.tools import ToolUse


class Block(NamedTuple):
    kind: Literal["text", "call"]
    number: int = 0  # of a call, among the answer's calls
    id: str = ""  # of a call
    name: str = ""  # of a call's tool


class Start(NamedTuple):
    pass


class Open(NamedTuple):
    block: Block


class Delta(NamedTuple):
    block: Block
    text: str  # of a call: part of its arguments' JSON. In a chat with no tools, every token has one, perhaps empty.


class Close(NamedTuple):
    block: Block


class End(NamedTuple):
    reason: str  # the token's `FinishReason`, or "tool_calls"


AnswerEvent = Start | Open | Delta | Close | End


class AnswerReader:
    """Reads one answer. The events join to the same reply however its text is cut into pieces."""

    def __init__(self, tools: ToolUse | None, id_seed: str) -> None:
        """Calls' ids follow from `id_seed`, so a resumed answer repeats them."""
        self._parser = tools and ToolParser(tools.form, tools.names, tools.only, tools.most)
        self._is_forced, self._id_seed = bool(tools and tools.only), id_seed
        self._has_started, self._calls = False, 0
        self._block: Block | None = None

    def push(self, text: str, finish_reason: str | None = None) -> list[AnswerEvent]:
        events: list[AnswerEvent] = [] if self._has_started else [Start()]
        self._has_started = True
        pieces: list[Piece] = self._parser.push(text, bool(finish_reason)) if self._parser else [("text", text)]
        for kind, piece in pieces:
            if kind == "call":
                # Nine letters and digits, which Mistral's templates insist on.
                call_id = hashlib.sha256(f"{self._id_seed} {self._calls}".encode()).hexdigest()[:9]
                events += self._switch_to(Block("call", self._calls, call_id, piece))
                self._calls += 1
                continue
            if kind == "text" and self._block != (block := Block("text")):
                events += self._switch_to(block)
            assert self._block
            events.append(Delta(self._block, piece))
        if finish_reason:
            has_called = self._calls and not self._is_forced and finish_reason != "length"
            events += *self._switch_to(None), End("tool_calls" if has_called else finish_reason)
        return events

    def _switch_to(self, block: Block | None) -> list[AnswerEvent]:
        old, self._block = self._block, block
        return [*([Close(old)] if old else ()), *([Open(block)] if block else ())]
