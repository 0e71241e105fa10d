"""What a JSON schema allows, for argument syntaxes that are not JSON and so must treat each type apart."""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

JsonSchema = dict[str, Any]
Result = TypeVar("Result")

TYPES = "string", "number", "boolean", "null", "array", "object"

_MOST_BRANCHES, _MOST_DEPTH = 256, 16  # references can make a small schema stand for an endless one
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def branches(schema: object, root: JsonSchema) -> list[JsonSchema]:
    """Alternatives that each have one `type`, and no reference or union at their top."""
    return list(islice(_branches(schema, root, _MOST_DEPTH), _MOST_BRANCHES))


def properties_of(schema: JsonSchema) -> JsonSchema:
    return _as(dict, schema.get("properties"))


def required_of(schema: JsonSchema) -> list[str]:
    return list(dict.fromkeys(key for key in _as(list, schema.get("required")) if isinstance(key, str)))


def parameter_types(root: JsonSchema, key: str) -> set[str]:
    objects = [each for each in branches(root, root) if each["type"] == "object"]
    listed = [properties_of(each)[key] for each in objects if key in properties_of(each)]
    schemas = listed or [each.get("additionalProperties") for each in objects]
    return {branch["type"] for schema in schemas for branch in branches(schema, root)}


def _branches(given: object, root: JsonSchema, depth: int) -> Iterator[JsonSchema]:
    schema = dict(_as(dict, given)) if depth else {}
    if isinstance(reference := schema.pop("$ref", None), str):
        path = (step.replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
        target = functools.reduce(lambda inside, step: _as(dict, inside.get(step)), path, root)
        yield from _branches(_merge(target, schema), root, depth - 1)
    elif parts := _as(list, schema.pop("allOf", None)):
        yield from _branches(functools.reduce(_merge, parts, schema), root, depth - 1)
    elif options := _as(list, schema.pop("anyOf", None) or schema.pop("oneOf", None)):
        for option in options:
            yield from _branches(_merge(schema, option), root, depth - 1)
    elif values := [schema.pop("const")] if "const" in schema else _as(list, schema.get("enum")):
        for kind in dict.fromkeys(map(type_of, values)):
            yield {"type": kind, "enum": [value for value in values if type_of(value) == kind]}
    else:
        named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        yield from (schema | {"type": kind} for kind in [k for k in (*TYPES, "integer") if k in named] or TYPES)


def _merge(first: JsonSchema, other: object) -> JsonSchema:
    second = _as(dict, other)
    joined = {
        "properties": properties_of(first) | properties_of(second),
        "required": required_of(first) + required_of(second),
    }
    return first | second | {key: value for key, value in joined.items() if value}


def _as(kind: type[Result], value: object) -> Result:
    """Tools come from anywhere, so a keyword's value may be of any type."""
    return value if isinstance(value, kind) else kind()
