"""An answer as one stream of events, from which every dialect writes its reply. A whole reply is the events joined.

`Start` comes first. Each block then has an `Open`, its `Delta`s and a `Close`, and blocks never interleave. `End` comes
last. A request that fails has none, and its dialect writes the failure.
"""

import hashlib
from typing import Literal, NamedTuple

from protocol.chat.formats.turn_reader import Markup, Piece, TurnReader
from protocol.chat.tools import ToolUse


class Block(NamedTuple):
    kind: Literal["thought", "text", "call"]
    number: int = 0  # of a call, among the answer's calls
    id: str = ""  # of a call
    name: str = ""  # of a call's tool


class Start(NamedTuple):
    pass


class Open(NamedTuple):
    block: Block


class Delta(NamedTuple):
    block: Block
    text: (
        str  # of a call: part of its arguments' JSON. In an answer with no markup, every token has one, perhaps empty.
    )


class Close(NamedTuple):
    block: Block
    is_whole: bool = True  # else it is a call that was cut short, whose arguments are not JSON


class End(NamedTuple):
    reason: str  # the token's `FinishReason`, or "tool_calls"


AnswerEvent = Start | Open | Delta | Close | End


class AnswerPlan(NamedTuple):
    """What to look for in an answer, and what to show of it."""

    markup: Markup = Markup()
    tools: ToolUse | None = None
    is_bound: bool = False  # a grammar holds it to either calls or a text of some form
    thought_fields: tuple[str, ...] = ()  # its names in OpenAI's chat. With none, the thought is hidden.


class AnswerReader:
    """Reads one answer. The events join to the same reply however its text is cut into pieces."""

    def __init__(self, plan: AnswerPlan | None, id_seed: str) -> None:
        """Calls' ids follow from `id_seed`, so a resumed answer repeats them."""
        self.plan = plan = plan or AnswerPlan()
        self.thought_tokens = 0  # without the markers
        schemas = {name: tool.arguments for name, tool in plan.tools.functions.items()} if plan.tools else {}
        self.is_plain = not (schemas or plan.markup.thought_format)
        self._reader = None if self.is_plain else TurnReader(plan.markup, schemas, plan.is_bound)
        self._id_seed, self._has_started = id_seed, False
        self._calls = self._whole_calls = self._undecided_tokens = 0
        self._is_dropping = False
        self._block: Block | None = None

    def push(self, text: str, finish_reason: str | None = None, token: int = -1) -> list[AnswerEvent]:
        """`text` is what the token with that id adds."""
        events: list[AnswerEvent] = [] if self._has_started else [Start()]
        self._has_started = True
        pieces: list[Piece] = [("text", text)]
        if self._reader:
            self._undecided_tokens += self._reader.is_thinking
            pieces = self._reader.push(text, token, bool(finish_reason), finish_reason not in (None, "eos_token"))
        for piece in pieces:
            events += self._to_events(*piece)
        if finish_reason:
            has_called = self.plan.tools and not self.plan.tools.is_named and 0 < self._calls == self._whole_calls
            events += (
                *self._switch_to(None),
                End("tool_calls" if has_called and finish_reason != "length" else finish_reason),
            )
        return events

    def _to_events(self, kind: str, text: str) -> list[AnswerEvent]:
        if kind == "thought":
            self.thought_tokens, self._undecided_tokens = self.thought_tokens + self._undecided_tokens, 0
            return self._add(Block("thought"), text) if self.plan.thought_fields else []
        if kind == "text":
            return self._add(Block("text"), text)
        if kind == "call":
            self._is_dropping = bool(self._calls and self.plan.tools and not self.plan.tools.allows_several)
        if self._is_dropping:
            return []
        if kind == "call":
            # Nine letters and digits, which Mistral's templates insist on.
            call_id = hashlib.sha256(f"{self._id_seed} {self._calls}".encode()).hexdigest()[:9]
            self._calls += 1
            return self._switch_to(Block("call", self._calls - 1, call_id, text))
        assert self._block
        if kind == "arguments":
            return [Delta(self._block, text)]
        self._whole_calls += 1
        return self._switch_to(None, is_whole=True)

    def _add(self, block: Block, text: str) -> list[AnswerEvent]:
        return [*(self._switch_to(block) if block != self._block else ()), Delta(block, text)]

    def _switch_to(self, block: Block | None, is_whole: bool = False) -> list[AnswerEvent]:
        old, self._block = self._block, block
        return [*([Close(old, is_whole or old.kind != "call")] if old else ()), *([Open(block)] if block else ())]
