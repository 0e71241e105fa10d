"""Find tool calls in an answer as it is generated. The result does not depend on how the text is cut into pieces."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from protocol.wire.model_info import ChatTemplate


class ToolFormat(NamedTuple):
    """A call is a JSON object with a name and arguments. Formats differ in what stands around it."""

    markers: tuple[str, ...]  # the first one opens calls
    sign: str = ""  # a chat template that holds this text uses the format
    needs_marker: bool = True  # else an answer may simply begin with a call
    has_bare_names: bool = False  # a call may also be `name[ARGS]{...}`


# A template has the first format whose sign it holds.
TOOL_FORMATS = {
    "hermes": ToolFormat(("<tool_call>", "</tool_call>"), "<tool_call>"),
    "mistral": ToolFormat(("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", has_bare_names=True),
    "llama3_json": ToolFormat(("<|python_tag|>",), "<|start_header_id|>", needs_marker=False),
}
PLAIN_JSON = ToolFormat((), needs_marker=False)  # what our grammar for calls gives

# Text of the answer, the name of a call that begins, or text of the latest call's arguments.
Piece = tuple[Literal["text", "call", "arguments"], str]

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_LONGEST_HEAD = 512
_NAME_CHARACTER = re.compile(r"[\w.-]")
_SEPARATORS = frozenset(" \t\r\n,;[]")


def find_format(template: ChatTemplate) -> ToolFormat | None:
    """How the model writes calls unforced. One whose template knows no tools is told to write them as Hermes does."""
    if (source := template.source or "") and template.tool_call_parser not in TOOL_FORMATS and template.knows_tools:
        if "<tool_call>" in source and ("<function=" in source or "<arg_key>" in source):  # XML in Hermes' tags
            return None
        return next((form for form in TOOL_FORMATS.values() if form.sign in source), None)
    return TOOL_FORMATS.get(template.tool_call_parser or "", TOOL_FORMATS["hermes"])


class ToolParser:
    def __init__(
        self, form: ToolFormat, names: Collection[str], only: str | None = None, most: int | None = None
    ) -> None:
        """With `only`, the whole answer is the arguments of that tool. Calls after the first `most` are dropped."""
        self._form, self._names, self._only, self._most = form, names, only, most
        self._state: Callable[[str], None] = self._in_text if form.needs_marker else self._in_gap
        self._undecided = ""  # may be the start of a marker
        self._held = ""  # content, unless a call follows
        self._body = ""  # of the object or the bare name being read
        self._follows_call = self._is_dropping = False
        self._nesting, self._arguments_depth, self._calls = _Nesting(), 0, 0
        self._pieces: list[Piece] = []

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        if self._only:
            if text and not self._calls:
                self._open_call(self._only)
            self._add_arguments(text)
        else:
            self._split_symbols(text)
        if is_last:
            for character in self._undecided:
                self._state(character)
            if self._body or not self._follows_call:
                self._give_up()
        runs, self._pieces = itertools.groupby(self._pieces, key=lambda piece: piece[0] != "call" and piece[0]), []
        return [each for kind, run in runs for each in ([(kind, "".join(text for _, text in run))] if kind else run)]

    def _split_symbols(self, text: str) -> None:
        """Feed the current state markers, and single characters."""
        for character in text:
            self._undecided += character
            while self._undecided and not any(marker.startswith(self._undecided) for marker in self._form.markers):
                self._state(self._undecided[0])
                self._undecided = self._undecided[1:]
            if self._undecided in self._form.markers:
                self._state(self._undecided)
                self._undecided = ""

    def _in_text(self, symbol: str) -> None:
        self._held += symbol
        if symbol in self._form.markers[:1]:
            self._state = self._in_gap
        elif not symbol.isspace():
            self._give_up()

    def _in_gap(self, symbol: str) -> None:
        """Before a call, or after one."""
        if symbol in self._form.markers or symbol in _SEPARATORS:
            self._held += symbol
            self._follows_call &= symbol not in self._form.markers[:1]
        elif symbol == "{":
            self._state, self._nesting = self._in_object, _Nesting()
            self._in_object(symbol)
        elif self._form.has_bare_names and not self._follows_call and _NAME_CHARACTER.fullmatch(symbol):
            self._state, self._body = self._in_bare_name, symbol
        else:
            self._held = symbol if self._follows_call else self._held + symbol
            self._give_up()

    def _in_bare_name(self, symbol: str) -> None:
        if symbol == "{" and (name := self._body.removesuffix(self._form.markers[-1])) in self._names:
            self._nesting = _Nesting()
            self._nesting.pass_over(symbol)
            self._begin_arguments(name)
        else:
            self._body += symbol
            if not (_NAME_CHARACTER.fullmatch(symbol) or symbol == self._form.markers[-1]):
                self._give_up()

    def _in_object(self, symbol: str) -> None:
        """With the name first, the arguments can stream. In any other order the object is read whole."""
        self._body += symbol
        self._nesting.pass_over(symbol)
        head = _HEAD.fullmatch(self._body) if symbol == "{" and len(self._body) < _LONGEST_HEAD else None
        if head and head[1] in self._names:
            self._begin_arguments(head[1])
        elif not self._nesting.depth:
            if call := self._read_whole():
                self._open_call(call[0])
                self._add_arguments(call[1])
                self._state = self._in_gap
            else:
                self._give_up()

    def _in_arguments(self, symbol: str) -> None:
        self._add_arguments(symbol)
        self._nesting.pass_over(symbol)
        if self._nesting.depth < self._arguments_depth:
            self._state = self._after_arguments if self._nesting.depth else self._in_gap

    def _after_arguments(self, symbol: str) -> None:
        self._nesting.pass_over(symbol)
        if not self._nesting.depth or symbol in self._form.markers:
            self._state = self._in_gap

    def _read_whole(self) -> tuple[str, str] | None:
        with contextlib.suppress(ValueError, RecursionError):
            call = json.loads(self._body)
            arguments = call.get("arguments", call.get("parameters", {} if call.keys() == {"name"} else None))
            if isinstance(call.get("name"), str) and call["name"] in self._names and isinstance(arguments, dict | str):
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                return call["name"], text
        return None

    def _give_up(self) -> None:
        """What was held back is no call."""
        if text := self._held + self._body:
            self._pieces.append(("text", text))
        self._held, self._body, self._follows_call, self._state = "", "", False, self._in_text

    def _begin_arguments(self, name: str) -> None:
        self._open_call(name)
        self._add_arguments("{")
        self._state, self._arguments_depth = self._in_arguments, self._nesting.depth

    def _open_call(self, name: str) -> None:
        self._held, self._body, self._follows_call = "", "", True
        self._is_dropping = self._calls == self._most
        if not self._is_dropping:
            self._calls += 1
            self._pieces.append(("call", name))

    def _add_arguments(self, text: str) -> None:
        if text and not self._is_dropping:
            self._pieces.append(("arguments", text))


class _Nesting:
    """How many JSON objects are open."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._is_escaped = False

    def pass_over(self, symbol: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif symbol == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._is_escaped = symbol == "\\"
        else:
            self.depth += (symbol == "{") - (symbol == "}")
