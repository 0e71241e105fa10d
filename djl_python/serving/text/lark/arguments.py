"""The arguments that a tool's schema allows, in the syntax of the model's format."""

import json
from collections.abc import Callable, Iterator

from llguidance import regex_to_lark

from djl_python.serving.text.lark.rules import CALL_LAYOUT, NOTHING, Rules, literal
from protocol.chat.formats.argument_reader import BARE_KEY
from protocol.chat.formats.call_writer import write_key
from protocol.chat.formats.calls import PYTHONIC, ArgumentSyntax, LiteralArguments, TaggedArguments
from protocol.chat.formats.patterns import escape, to_regex
from protocol.chat.formats.schemas import JsonSchema, branches, properties_of, required_of

# From what stands before it, its key if that is listed, and its value's schema, to the rule for a member of an object.
Member = Callable[[str, str | None, object], str]

_TRACKED_KEYS = 64  # a rule's parameter has this many bits
_WORDS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}
_ONLY_IN_JSON = {"prefixItems", "contains", "patternProperties", "minProperties", "maxProperties", "not", "if"}
_STRING_LIMITS = {"enum", "pattern", "minLength", "maxLength"}
# llguidance knows formats only inside JSON's quotes.
_DATE = "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:\.[0-9]+)?(?:Z|[-+](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
}


class ArgumentRules:
    def __init__(self, rules: Rules, syntax: ArgumentSyntax, root: JsonSchema, is_lenient: bool) -> None:
        self._rules, self._syntax, self._root, self._is_lenient = rules, syntax, root, is_lenient
        self._literals = syntax if isinstance(syntax, LiteralArguments) else PYTHONIC
        self._values: dict[int, str] = {}  # by the schema's id, since references may form a cycle

    def rule(self) -> str:
        if not isinstance(self._syntax, TaggedArguments | LiteralArguments):
            return self._json(self._root)
        objects = [each for each in branches(self._root, self._root) if each["type"] == "object"]
        if isinstance(self._syntax, TaggedArguments):
            return self._rules.either(self._members(each, self._tagged, "") for each in objects)
        return self._rules.either(self._pairs(each, self._literals.key) for each in objects)

    def _json(self, schema: JsonSchema) -> str:
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root} | schema
        return self._rules.json(schema, **CALL_LAYOUT, lenient=self._is_lenient)

    def _members(self, schema: JsonSchema, member: Member, between: str) -> str:
        """In any order, and each once. The rule's parameter has a bit for each key that has come."""
        rules, properties, required = self._rules, properties_of(schema), required_of(schema)
        keys = [key for key in dict.fromkeys([*required, *properties]) if properties.get(key) is not False]
        if not keys:
            if (values := schema.get("additionalProperties")) is False:
                return NOTHING
            return rules.add(f"({member('', None, values)} {member(between, None, values)}*)?")
        rest, needed = rules.reserve(), min(len(required), _TRACKED_KEYS)
        firsts = [] if required else [NOTHING]
        others = [f"{NOTHING} %if is_ones([0:{needed}])" if required else NOTHING]
        for index, key in enumerate(keys):
            is_tracked = index < _TRACKED_KEYS
            firsts.append(f"{member('', key, properties.get(key))} {rest}::{is_tracked << index:#x}")
            onward = f"set_bit({index}) %if bit_clear({index})" if is_tracked else "_"
            others.append(f"{member(between, key, properties.get(key))} {rest}::{onward}")
        rules.define(f"{rest}::_", " | ".join(others))
        return rules.either(firsts)

    def _tagged(self, _: str, key: str | None, schema: object) -> str:
        rules, syntax = self._rules, self._syntax
        assert isinstance(syntax, TaggedArguments)
        options = branches(schema, self._root)
        strings = [each for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] != "string"]
        is_free, is_flagged = any(map(_is_free, strings)), "$is_string" in syntax.before
        # The padding is no part of a value, so where a string's length counts, it must be there.
        padding = f"(?:{escape(syntax.padding)})" + ("" if strings and not is_free else "?")

        def alternatives() -> Iterator[tuple[str, str]]:
            if strings:
                # The lexer cannot try a raw string and a word side by side, so they are one lexeme.
                words = [_WORDS[each["type"]] for each in others if each["type"] == "null" and not is_flagged]
                yield "true", self._raw(" | ".join([*map(self._string, strings), *words]), padding, syntax.after)
            if others and (is_flagged or not is_free):
                yield "false", f"{rules.either(map(self._literal, others))} /{padding}/ {rules.spell(syntax.after)}"

        opening = "" if is_free and not is_flagged else f"/{padding}/"
        slot = BARE_KEY if key is None else escape(key)
        return rules.either(
            f"{rules.spell(syntax.before, key=slot, is_string=flag)} {opening} {value}"
            for flag, value in alternatives()
        )

    def _string(self, schema: JsonSchema) -> str:
        """The terminal for its raw text."""
        if "enum" in schema:
            return self._rules.terminal(" | ".join(map(literal, schema["enum"])))
        parts = [f"/(?s:.){_repeats(schema.get('minLength'), schema.get('maxLength'))}/"]
        if isinstance(pattern := schema.get("pattern"), str):
            before, after = (
                "" if is_anchored else "(?s:.*)" for is_anchored in (pattern[:1] == "^", pattern[-1:] == "$")
            )
            parts.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
        if form := _FORMATS.get(schema.get("format", "")):
            parts.append(f"/{form}/")
        return self._rules.terminal(" & ".join(parts))

    def _raw(self, text: str, padding: str, end: str) -> str:
        """Up to the first `end`. Its letters before any token are part of the lexeme, which would swallow them."""
        letters, *rest = self._rules.tokens.split(end)
        body = f"({text}) /{padding}{to_regex(letters)}/"
        return f"{self._rules.terminal(body)} {self._rules.spell(''.join(rest))}" if rest else self._rules.lazy(body)

    def _pairs(self, schema: JsonSchema, pattern: str) -> str:
        def member(before: str, key: str | None, value: object) -> str:
            form, text = write_key(pattern, "any" if key is None else key)
            spelled = self._rules.spell(before + form, key=BARE_KEY if key is None else escape(text))
            return self._rules.add(f"{spelled} {self._value(value)}")

        return self._members(schema, member, self._literals.between)

    def _value(self, schema: object) -> str:
        if id(schema) not in self._values:
            self._values[id(schema)] = name = self._rules.reserve()
            self._rules.define(name, " | ".join(map(self._literal, branches(schema, self._root))))
        return self._values[id(schema)]

    def _literal(self, schema: JsonSchema) -> str:
        """Where the syntax has no way of its own to meet the schema, JSON serves."""
        rules, syntax, kind = self._rules, self._literals, schema["type"]
        if kind == "string" and syntax.raw_quote:
            return f"{rules.spell(syntax.raw_quote)} {self._raw(self._string(schema), '', syntax.raw_quote)}"
        if kind == "string" and not {"pattern", "format"} & schema.keys():
            free = rf"/'(?:[^'\\]|\\['\x22\\nrt]){_repeats(schema.get('minLength'), schema.get('maxLength'))}'/"
            quoted = [literal(repr(each)) for each in schema.get("enum", ()) if each.isprintable()]
            return rules.either([self._json(schema), *(quoted if "enum" in schema else [free])])
        if "enum" in schema or _ONLY_IN_JSON & schema.keys() or kind in ("string", "number", "integer"):
            return self._json(schema)
        if kind == "object":
            return f'"{{" {self._pairs(schema, syntax.nested_key)} "}}"'
        if kind == "array":
            least, most, item = schema.get("minItems") or 0, schema.get("maxItems"), self._value(schema.get("items"))
            more = f"({rules.spell(syntax.between)} {item}){_repeats(max(least - 1, 0), most and most - 1)}"
            items = NOTHING if most == 0 else item if most == 1 else f"{item} {more}"
            return f'"[" ({items}){"" if least else "?"} "]"'
        return _WORDS[kind]


def _is_free(string: JsonSchema) -> bool:
    return not (_STRING_LIMITS & string.keys() or string.get("format") in _FORMATS)


def _repeats(least: int | None, most: int | None) -> str:
    return f"{{{least or 0:d},{'' if most is None else format(most, 'd')}}}"
