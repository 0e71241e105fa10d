"""Read the calls of one format from an answer, as it is generated."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from protocol.chat.formats.argument_reader import ArgumentReader
from protocol.chat.formats.calls import CallLayout, JsonArguments, ToolFormat
from protocol.chat.formats.patterns import GAP, MarkerTokens, either, spellings
from protocol.chat.formats.scanner import Found, Reading, Scanner
from protocol.chat.formats.schemas import JsonSchema

# With "call" comes its tool's name. "whole" follows the last of its arguments, unless it was cut short.
Kind = Literal["thought", "text", "call", "arguments", "whole"]
Write = Callable[[Kind, str], object]


class _LayoutRegexes(NamedTuple):
    first_heads: list[str]
    next_heads: list[str]
    tails: list[str]
    closings: list[str]


class CallReader:
    def __init__(
        self, scanner: Scanner, form: ToolFormat, tokens: MarkerTokens, tools: Mapping[str, JsonSchema]
    ) -> None:
        self._scanner, self._form, self._tokens, self._tools = scanner, form, tokens, tools
        self._layouts, self._marker, self.start = _compile(form, tokens)  # `start` finds where calls may begin

    def read(self, write: Write) -> Reading[bool]:
        """Read the calls that begin here, if any do."""
        for layout in self._layouts:
            if head := (yield from self._take_head(layout.first_heads)):
                yield from self._read_calls(layout, head, write)
                return True
        if self._scanner.was_cut and (yield from self._scanner.peek(self._marker)):
            return any(self._scanner.drop_if_begun(head) for layout in self._layouts for head in layout.first_heads)
        return isinstance(self._form.arguments, JsonArguments) and (yield from self._read_unusual(write))

    def _take_head(self, heads: list[str]) -> Reading[Found]:
        for head in heads:
            if (found := (yield from self._scanner.peek(head))) and found["name"] in self._tools:
                return (yield from self._scanner.take(head))
        return None

    def _read_calls(self, layout: _LayoutRegexes, head: Found, write: Write) -> Reading[None]:
        arguments = ArgumentReader(self._scanner, self._tokens, functools.partial(write, "arguments"))
        while head:
            write("call", head["name"])
            if not (yield from arguments.read(self._form.arguments, self._tools[head["name"]])):
                break
            write("whole", "")
            yield from self._scanner.take(*layout.tails)
            head = yield from self._take_head(layout.next_heads)
        yield from self._scanner.take(*layout.closings)
        self._scanner.drop_if_begun(either([*layout.tails, *layout.next_heads, *layout.closings]))

    def _read_unusual(self, write: Write) -> Reading[bool]:
        """With no grammar, a model may put the name last, leave the arguments out, or give them as a string."""
        scanner, parts = self._scanner, list[str]()
        kept, scanner.keeps_text, start = scanner.keeps_text, True, scanner.at
        if (yield from scanner.take(f"{self._marker}{GAP}\\[?{GAP}(?P<next>\\{{)")):
            yield from ArgumentReader(scanner, self._tokens, parts.append).json_object()
        scanner.keeps_text = kept
        with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
            call = json.loads("".join(parts))
            arguments = call.get("arguments", call.get("parameters", {} if call.keys() == {"name"} else None))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if call["name"] in self._tools and isinstance(arguments, dict):
                write("call", call["name"])
                write("arguments", json.dumps(arguments, ensure_ascii=False))
                write("whole", "")
                endings = (each for layout in self._form.layouts for each in _endings(layout))
                yield from scanner.take(*map(self._tokens.to_regex, endings))
                return True
        scanner.at = start
        return False


def _endings(layout: CallLayout) -> list[str]:
    """What follows the brace that closes a lone call."""
    return [(spellings(layout.tail)[0].removeprefix("~}") + each) or "~]" for each in spellings(layout.closing)]


@functools.lru_cache(maxsize=64)
def _compile(form: ToolFormat, tokens: MarkerTokens) -> tuple[list[_LayoutRegexes], str, str]:
    following = r"\{" if isinstance(form.arguments, JsonArguments) else "(?s:.)"

    def head(pattern: str) -> str:
        return tokens.to_regex(pattern, name=r"(?P<name>[\w.-]{1,256}+)") + f"(?P<next>{following})"

    def regexes(layout: CallLayout) -> _LayoutRegexes:
        tails, closings = ([*map(tokens.to_regex, spellings(each))] for each in (layout.tail, layout.closing))
        firsts = [head(f"~{each}") for each in layout.first_heads]
        return _LayoutRegexes(firsts, list(map(head, layout.next_heads)), tails, closings)

    marker = either(tokens.to_regex(f"~{each}") for each in form.markers)
    unmarked = [each for layout in form.layouts for each in layout.first_heads if not form.marker_of(each)]
    start = either([marker, *(head(f"~{each}") for each in unmarked if not form.starts_answer)])
    return list(map(regexes, form.layouts)), marker, start
