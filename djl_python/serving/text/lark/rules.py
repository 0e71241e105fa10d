"""The rules of one Lark grammar.

llguidance cuts text into lexemes greedily, and never goes back. So a run of text in a pattern is always one lexeme, and
free text ends only at a control token, or where a lazy lexeme matches.
"""

import json
from collections.abc import Iterable
from typing import Any

from protocol.chat.formats.patterns import MarkerTokens, to_regex

NOTHING = '""'

# With free whitespace a model can pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Some models were trained to call with no spaces.
CALL_LAYOUT = {"item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    def __init__(self, tokens: MarkerTokens) -> None:
        self.tokens = tokens
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, attributes: str = "", prefix: str = "r") -> str:
        if (key := (body, attributes, prefix)) not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key] + attributes, body)
        return self._names[key]

    def either(self, bodies: Iterable[str]) -> str:
        return self.add(" | ".join(dict.fromkeys(bodies)))

    def terminal(self, body: str) -> str:
        """One lexeme. As a rule, each of its parts would be an item for the parser."""
        return self.add(body, prefix="T")

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self.add(self.terminal(body), "[lazy]")

    def json(self, schema: Any, **options: Any) -> str:
        """Each schema is a rule of its own, so its `$ref`s mean what they did."""
        if not isinstance(schema, dict):
            raise ValueError("a schema must be a JSON object")
        return self.add(f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | options})}")

    def spell(self, pattern: str, **slots: str) -> str:
        """A pattern of a format's row. Each slot is given as a regex."""
        ids, parts = dict(self.tokens), enumerate(self.tokens.split(pattern))
        spelled = (
            f"<[{ids[part]}]>" if index % 2 else f"/{to_regex(part, True, **slots)}/" for index, part in parts if part
        )
        return " ".join(spelled) or NOTHING


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
