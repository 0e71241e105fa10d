"""Write calls as the model would have, for a chat template that leaves them out."""

import json
import re
from typing import Any

from protocol.chat.formats.argument_reader import BARE_KEY
from protocol.chat.formats.calls import ArgumentSyntax, JsonArguments, LiteralArguments, TaggedArguments, ToolFormat
from protocol.chat.formats.patterns import write


def write_calls(form: ToolFormat, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Each call is its tool's name and its arguments."""
    return _lay_out(form, [(name, _write_arguments(form.arguments, arguments)) for name, arguments in calls])


def write_example(form: ToolFormat) -> str:
    is_json = isinstance(form.arguments, JsonArguments)
    return _lay_out(form, [("its name", "{...}" if is_json else _write_arguments(form.arguments, {"key": "value"}))])


def write_key(pattern: str, key: str) -> tuple[str, str]:
    """A pattern of `LiteralArguments` and the text for its slot. A key that cannot stand bare is a JSON string."""
    return (pattern, key) if re.fullmatch(BARE_KEY, key) else (pattern.replace('"', ""), _dump(key))


def _lay_out(form: ToolFormat, calls: list[tuple[str, str]]) -> str:
    layout = form.layouts[0]
    texts = (write(layout.head, name=name) + arguments + write(layout.tail) for name, arguments in calls)
    return write(layout.opening) + write(layout.between).join(texts) + write(layout.closing)


def _write_arguments(syntax: ArgumentSyntax, arguments: dict[str, Any]) -> str:
    if isinstance(syntax, TaggedArguments):
        return "".join(_write_tagged(syntax, key, value) for key, value in arguments.items())
    if isinstance(syntax, LiteralArguments):
        return _write_pairs(syntax, syntax.key, arguments)
    return _dump(arguments)


def _write_tagged(syntax: TaggedArguments, key: str, value: Any) -> str:
    before = write(syntax.before, key=key, is_string=_dump(is_string := isinstance(value, str)))
    return f"{before}{syntax.padding}{value if is_string else _dump(value)}{syntax.padding}{write(syntax.after)}"


def _write_pairs(syntax: LiteralArguments, pattern: str, values: dict[str, Any]) -> str:
    keys = (write_key(pattern, key) for key in values)
    pairs = zip(keys, [_write_literal(syntax, value) for value in values.values()], strict=True)
    return write(syntax.between).join(write(form, key=key) + value for (form, key), value in pairs)


def _write_literal(syntax: LiteralArguments, value: Any) -> str:
    match value:
        case str() if syntax.raw_quote:
            return f"{syntax.raw_quote}{value}{syntax.raw_quote}"
        case list():
            return f"[{write(syntax.between).join([_write_literal(syntax, each) for each in value])}]"
        case dict():
            return f"{{{_write_pairs(syntax, syntax.nested_key, value)}}}"
    return _dump(value)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
