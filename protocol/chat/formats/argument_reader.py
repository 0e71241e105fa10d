"""Read a call's arguments in any syntax, and pass them on as JSON text while they arrive."""

import contextlib
import json
import re

from protocol.chat.formats.calls import ArgumentSyntax, LiteralArguments, TaggedArguments
from protocol.chat.formats.patterns import GAP, MarkerTokens, either, escape
from protocol.chat.formats.scanner import Emit, Reading, Scanner
from protocol.chat.formats.schemas import JsonSchema, parameter_types, type_of

BARE_KEY = r"[a-zA-Z0-9_$.-]+"  # any other is quoted

_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = r"(?P<word>[\w$.+-]++)(?P<next>(?s:.))"
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[^xu])"
_PUNCTUATION = {",": ", ", ":": ": ", "=": ": ", "(": "[", ")": "]"}


class ArgumentReader:
    """Each method returns whether what it read was whole."""

    def __init__(self, scanner: Scanner, tokens: MarkerTokens, emit: Emit) -> None:
        self._scanner, self._tokens, self._emit = scanner, tokens, emit

    def read(self, syntax: ArgumentSyntax, schema: JsonSchema) -> Reading[bool]:
        if isinstance(syntax, TaggedArguments):
            return self._tagged(syntax, schema)
        if isinstance(syntax, LiteralArguments):
            return self._pairs(self._tokens.to_regex(syntax.raw_quote))
        return self.json_object()

    def json_object(self) -> Reading[bool]:
        depth, is_in_string = 0, False
        while found := (yield from self._scanner.through(r'(?s)\\.|"' if is_in_string else r'[{}"]', self._emit)):
            self._emit(symbol := found[0])
            is_in_string ^= symbol == '"'
            if not (depth := depth + (symbol == "{") - (symbol == "}")):
                return True
        return False

    def _tagged(self, syntax: TaggedArguments, schema: JsonSchema) -> Reading[bool]:
        before = self._tokens.to_regex(syntax.before, key="(?P<key>(?s:.){1,256}?)", is_string="(?P<flag>true|false)")
        padding, opening = f"(?:{escape(syntax.padding)})?", "{"
        after = padding + self._tokens.to_regex(syntax.after)
        while found := (yield from self._scanner.take(before)):
            self._emit(f"{opening}{_dump(found['key'])}: ")
            opening, types = ", ", parameter_types(schema, found["key"])
            if flag := found.groupdict().get("flag"):
                types = {"string"} if flag == "true" else set()
            yield from self._scanner.take(escape(syntax.padding))
            if types == {"string"}:
                is_whole = yield from self._raw_string(after)
            elif "string" in types:
                is_whole = yield from self._string_or_other(after, types)
            else:
                is_whole = (yield from self._literal("")) and bool((yield from self._scanner.through(after)))
            if not is_whole:
                return False
        if self._scanner.drop_if_begun(before) and self._scanner.was_cut:
            return False
        self._emit("{}" if opening == "{" else "}")
        return True

    def _string_or_other(self, end: str, types: set[str]) -> Reading[bool]:
        parts: list[str] = []
        is_whole = bool((yield from self._scanner.through(end, parts.append)))
        value = text = "".join(parts)
        with contextlib.suppress(ValueError, RecursionError):
            other = json.loads(_WORDS.get(text, text))
            json.dumps(other, allow_nan=False)
            if (kind := type_of(other)) != "string" and {kind, kind.replace("integer", "number")} & types:
                value = other
        self._emit(_dump(value))
        return is_whole

    def _pairs(self, raw_quote: str) -> Reading[bool]:
        """Up to the bracket that ends them, which is part of the call's tail."""
        self._emit("{")
        separator = ""
        while found := (yield from self._scanner.until(r"\S")):
            if found[0] in ")}":
                self._emit("}")
                return True
            self._emit(separator)
            if not ((yield from self._literal(raw_quote)) and (yield from self._scanner.take(GAP + "[:=]"))):
                return False
            self._emit(separator := ": ")
            if not (yield from self._literal(raw_quote)):
                return False
            yield from self._scanner.take(GAP + ",")
            separator = ", "
        return False

    def _literal(self, raw_quote: str) -> Reading[bool]:
        """One value or key. It is translated symbol by symbol, so its depth costs nothing."""
        depth, quotes = 0, either(filter(None, (raw_quote, "['\"]")))
        while (yield from self._scanner.until(r"\S")):
            if found := (yield from self._scanner.take(quotes)):
                is_python = found[0] in ("'", '"')
                if not (yield from self._quoted(found[0]) if is_python else self._raw_string(raw_quote)):
                    return False
            elif found := (yield from self._scanner.take(_WORD)):
                word = _WORDS.get(found["word"], found["word"])
                is_value = _JSON_WORD.fullmatch(word) and found["next"] not in ":="
                self._emit(word if is_value else _dump(found["word"]))
            elif found := (yield from self._scanner.take(r"[][{}(),:]" if depth else r"[\[{(]")):
                depth += (found[0] in "[{(") - (found[0] in "]})")
                self._emit(_PUNCTUATION.get(found[0], found[0]))
            else:
                return False
            if not depth:
                return True
        return False

    def _raw_string(self, end: str) -> Reading[bool]:
        self._emit('"')
        if is_whole := bool((yield from self._scanner.through(end, self._emit_escaped))):
            self._emit('"')
        return is_whole

    def _quoted(self, quote: str) -> Reading[bool]:
        self._emit('"')
        while found := (yield from self._scanner.through(f"{_ESCAPE}|{quote}", self._emit_escaped)):
            if (text := found[0]) == quote:
                self._emit('"')
                return True
            if text[1] in 'xu"\\/bfnrt':
                self._emit(text.replace("\\x", "\\u00"))
            else:
                self._emit_escaped("'" if text[1] == "'" else text)
        return False

    def _emit_escaped(self, text: str) -> None:
        self._emit(_dump(text)[1:-1])


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
