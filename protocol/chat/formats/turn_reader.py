"""Split an answer into its thought, its text and its calls, as it is generated."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from protocol.chat.formats.call_reader import CallReader, Kind, Write
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.formats.patterns import MarkerTokens, either
from protocol.chat.formats.scanner import Reading, Scanner
from protocol.chat.formats.schemas import JsonSchema
from protocol.chat.formats.thoughts import THOUGHT_FORMATS, ThoughtFormat
from protocol.tokenizer.control import ControlTokens

Piece = tuple[Kind, str]

_NO_THOUGHTS = ThoughtFormat((), (), ())


class Markup(NamedTuple):
    """How one answer is marked up. Formats are named by their rows, and an empty name means none."""

    tool_format: str = ""
    thought_format: str = ""
    is_in_thought: bool = False  # the prompt has opened it
    tokens: MarkerTokens = MarkerTokens()

    def with_tokens(self, control: ControlTokens) -> "Markup":
        rows = TOOL_FORMATS.get(self.tool_format), THOUGHT_FORMATS.get(self.thought_format)
        patterns = (pattern for row in rows if row for pattern in row.patterns)
        return self._replace(tokens=MarkerTokens(found for pattern in patterns for found in control.find(pattern)))


class TurnReader:
    def __init__(self, markup: Markup, tools: Mapping[str, JsonSchema], only_at_start: bool = False) -> None:
        """With `only_at_start`, an answer is either calls or text."""
        self.is_thinking = markup.is_in_thought
        self._scanner, self._only_at_start = Scanner(), only_at_start
        form = TOOL_FORMATS.get(markup.tool_format)
        self._calls = CallReader(self._scanner, form, markup.tokens, tools) if form and tools else None
        self._thoughts = _to_regexes(markup.thought_format, markup.tokens)
        self._markers = {token: name for name, token in markup.tokens}
        self._stand_ins = markup.tokens.stand_ins
        self._names = {ord(stand_in): name for name, stand_in in self._stand_ins.items()}
        self._awaited: list[str] = []  # markers whose token has come, but not yet their text
        self._unmarked = ""
        self._pieces: list[Piece] = []
        self._reading = self._read()

    def push(self, text: str, token: int = -1, has_ended: bool = False, was_cut: bool = False) -> list[Piece]:
        self._scanner.has_ended, self._scanner.was_cut = has_ended, was_cut
        self._scanner.feed(self._mark(text, token))
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _mark(self, text: str, token: int) -> str:
        """Put stand-ins for markers that are tokens. A possible stop string may have held back their text."""
        if token in self._markers:
            self._awaited.append(self._markers[token])
        marked, text = "", self._unmarked + text
        while self._awaited and self._awaited[0] in text:
            before, marker, text = text.partition(self._awaited.pop(0))
            marked += before + self._stand_ins[marker]
        self._unmarked = text if self._awaited and not self._scanner.has_ended else ""
        return marked + text.removesuffix(self._unmarked)

    def _write(self, kind: Kind, text: str) -> None:
        text = text.translate(self._names)
        if self._pieces and self._pieces[-1][0] == kind != "call":
            text = self._pieces.pop()[1] + text
        if text or kind == "whole":
            self._pieces.append((kind, text))

    def _read(self) -> Reading[None]:
        scanner, thoughts, calls = self._scanner, self._thoughts, self._calls
        if (yield from scanner.take(*thoughts.opening)) or self.is_thinking:
            yield from self._read_thought()
        if is_wrapped := bool((yield from scanner.take(*thoughts.answer_opening))):
            yield from self._skip_blank_lines()
        if calls and (yield from self._read_calls(self._write)):
            yield from scanner.until(r"\S")
        calls = None if self._only_at_start else calls

        channels = (*thoughts.opening, *thoughts.answer_opening) if thoughts.has_channels else ()
        closings = thoughts.answer_closing if is_wrapped or channels else ()
        stops = either([*channels, *closings, *([calls.start] if calls else ())])
        while (yield from scanner.until(stops, functools.partial(self._write, "text"))):
            if calls and (yield from self._read_calls(self._write)):
                yield from scanner.until(r"\S")
            elif channels and (yield from scanner.take(*thoughts.opening)):
                yield from self._read_thought()
            elif found := (yield from scanner.take(*channels, *closings)):
                if not channels and (yield from scanner.peek(r"\s{0,8}\S")):
                    self._write("text", found[0])  # it only closes an answer at the very end
            elif found := (yield from scanner.take("(?s:.)")):
                self._write("text", found[0])

    def _read_thought(self) -> Reading[None]:
        scanner, closings, self.is_thinking = self._scanner, self._thoughts.closing, True
        yield from scanner.until(r"\S")
        stops = either([*closings, *([self._calls.start] if self._calls else ())])
        while (yield from scanner.until(stops, functools.partial(self._write, "thought"))):
            if (yield from scanner.take(*closings)) or (yield from self._read_final_calls()):
                break
            if found := (yield from scanner.take("(?s:.)")):
                self._write("thought", found[0])
        self.is_thinking = False
        yield from self._skip_blank_lines()

    def _read_final_calls(self) -> Reading[bool]:
        """Some models call without closing their thought. Calls that the thought goes on after are only thought of."""
        scanner, pieces = self._scanner, list[Piece]()
        scanner.keeps_text, start = True, scanner.at
        yield from self._read_calls(lambda kind, text: pieces.append((kind, text)))
        are_last = pieces and pieces[-1][0] == "whole" and not (yield from scanner.until(r"\S")) and not scanner.was_cut
        scanner.keeps_text = False
        if not are_last:
            scanner.at = start
            return False
        for piece in pieces:
            self._write(*piece)
        return True

    def _read_calls(self, write: Write) -> Reading[bool]:
        has_called = False
        while self._calls and (yield from self._calls.read(write)):
            has_called = True
            if not (yield from self._scanner.peek(self._calls.start)):
                break
        return has_called

    def _skip_blank_lines(self) -> Reading[None]:
        """The indentation of the first line stays, unless it is the one space after a colon."""
        while (yield from self._scanner.take(r"[\x20\t\r]{0,8}\n")):
            pass
        yield from self._scanner.take(r"\x20(?P<next>\S)")


@functools.lru_cache(maxsize=64)
def _to_regexes(name: str, tokens: MarkerTokens) -> ThoughtFormat:
    """The row, with a regex for each pattern. They take the whitespace before them."""
    row = THOUGHT_FORMATS.get(name, _NO_THOUGHTS)

    def regexes(patterns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(tokens.to_regex(f"~{pattern}") for pattern in patterns)

    around = regexes(row.answer_opening), regexes(row.answer_closing)
    return ThoughtFormat(regexes(row.opening), regexes(row.closing), (), (), *around, row.has_channels)
