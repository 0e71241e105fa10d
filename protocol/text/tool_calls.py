"""Find tool calls in an answer as it is generated. The result does not depend on how the text is cut into pieces."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple


class ToolFormat(NamedTuple):
    """A call is a JSON object with a name and arguments. Formats differ in what stands around it."""

    markers: tuple[str, ...]  # the first one opens calls
    needs_marker: bool = True  # else an answer may simply begin with a call
    has_bare_names: bool = False  # a call may also be `name[ARGS]{...}`


TOOL_FORMATS = {
    "hermes": ToolFormat(("<tool_call>", "</tool_call>")),
    "llama3_json": ToolFormat(("<|python_tag|>",), needs_marker=False),
    "mistral": ToolFormat(("[TOOL_CALLS]", "[ARGS]"), has_bare_names=True),
}
PLAIN_JSON = ToolFormat((), needs_marker=False)  # what our grammar for calls gives

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_LONGEST_HEAD = 512
_NAME_CHARACTER = re.compile(r"[\w.-]")
_SEPARATORS = frozenset(" \t\r\n,;[]")


class ToolCallReader:
    """`push` and `finish` return deltas in OpenAI's shape. `content` and `calls` are their sums."""

    def __init__(
        self, form: ToolFormat, names: Collection[str], id_seed: str, only: str | None = None, most: int | None = None
    ) -> None:
        """With `only`, the whole answer is the arguments of that tool. Calls after the first `most` are dropped."""
        self.content = ""
        self.calls: list[dict[str, Any]] = []
        self._form, self._names, self._id_seed, self._only, self._most = form, names, id_seed, only, most
        self._state: Callable[[str], None] = self._in_text if form.needs_marker else self._in_gap
        self._undecided = ""  # may be the start of a marker
        self._held = ""  # content, unless a call follows
        self._body = ""  # of the object or the bare name being read
        self._follows_call = self._is_dropping = False
        self._nesting, self._arguments_depth = _Nesting(), 0
        self._delta: dict[str, Any] = {}

    def push(self, text: str) -> dict[str, Any]:
        if self._only:
            if text and not self.calls:
                self._open_call(self._only)
            self._add_arguments(text)
        else:
            self._split_symbols(text)
        delta, self._delta = self._delta, {}
        return delta

    def finish(self, text: str = "") -> dict[str, Any]:
        self._delta = self.push(text)
        for character in self._undecided:
            self._state(character)
        if self._body or not self._follows_call:
            self._give_up()
        return self._delta

    def message(self) -> dict[str, Any]:
        return {"content": self.content or None, "tool_calls": self.calls} if self.calls else {"content": self.content}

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
                return call["name"], arguments if isinstance(arguments, str) else json.dumps(
                    arguments, ensure_ascii=False
                )
        return None

    def _give_up(self) -> None:
        """What was held back is no call."""
        if text := self._held + self._body:
            self.content += text
            self._delta["content"] = self._delta.get("content", "") + text
        self._held, self._body, self._follows_call, self._state = "", "", False, self._in_text

    def _begin_arguments(self, name: str) -> None:
        self._open_call(name)
        self._add_arguments("{")
        self._state, self._arguments_depth = self._in_arguments, self._nesting.depth

    def _open_call(self, name: str) -> None:
        self._held, self._body, self._follows_call = "", "", True
        self._is_dropping = len(self.calls) == self._most
        if not self._is_dropping:
            # Nine letters and digits, which Mistral's templates insist on. A resumed answer gets the same ones.
            call = {
                "id": hashlib.sha256(f"{self._id_seed} {len(self.calls)}".encode()).hexdigest()[:9],
                "type": "function",
            }
            opening = {"index": len(self.calls), **call, "function": {"name": name, "arguments": ""}}
            self._delta.setdefault("tool_calls", []).append(opening)
            self.calls.append(call | {"function": {"name": name, "arguments": ""}})

    def _add_arguments(self, text: str) -> None:
        if text and not self._is_dropping:
            deltas = self._delta.setdefault(
                "tool_calls", [{"index": len(self.calls) - 1, "function": {"arguments": ""}}]
            )
            for call in (self.calls[-1], deltas[-1]):
                call["function"]["arguments"] += text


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
