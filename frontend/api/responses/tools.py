"""The kinds of tools that this API has, each offered to the model as a plain function."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import Field

from frontend.api.answering import Json
from protocol.chat.tools import MAX_TOOLS, ToolName
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema

logger = logging.getLogger(__name__)


class FlatTool(Schema):
    type: str = "function"
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: Json = Field(default_factory=dict)  # of a custom tool's input
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)  # of a namespace

    def as_function(self, name: str) -> Json:
        """A custom tool takes one text. Its grammar is shown, and enforced if it is a regex."""
        description, parameters = self.description, self.parameters
        if self.type == "custom":
            text: Json = {"type": "string"}
            match self.format:
                case {"syntax": "regex", "definition": str(pattern)}:
                    text["pattern"] = f"^(?:{pattern})$"
                case {"definition": str(grammar)}:
                    description = f"{description or ''}\nThe input follows this grammar:\n{grammar}".lstrip()
            only_input = {"required": ["input"], "additionalProperties": False}
            parameters = {"type": "object", "properties": {"input": text}, **only_input}
        return {"function": {"name": name, "description": description, "parameters": parameters, "strict": self.strict}}


class Offered(NamedTuple):
    namespace: str | None
    tool: FlatTool


class ToolBox:
    def __init__(self) -> None:
        self.offered: dict[str, Offered] = {}  # by the name that the model sees
        self.echo: list[Json] = []

    def add(self, field: str, tools: list[Any]) -> None:
        for given, tool in _read_tools(field, tools):
            members = [each for _, each in _read_tools(f"{field}.{tool.name}", tool.tools)]
            namespace = tool.name if tool.type == "namespace" else None
            for each in members if namespace else [tool]:
                self.offered[flat_name(namespace, each.name)] = Offered(namespace, each)
            if len(self.offered) > MAX_TOOLS:
                raise InvalidRequest(field, f"has more than {MAX_TOOLS} tools, which is the limit")
            described = {"type": tool.type, "description": tool.description, "parameters": tool.parameters}
            self.echo.append(given | described | {"strict": tool.strict} if tool.type == "function" else given)

    def functions(self) -> list[Json]:
        return [each.tool.as_function(name) for name, each in self.offered.items()]

    def to_choice(self, choice: str | Json) -> str | Json:
        """In the shape of a chat's `tool_choice`."""
        match choice:
            case str():
                return choice
            case {"type": "allowed_tools", "tools": list(tools)}:
                named = [each for tool in tools[: MAX_TOOLS + 1] if (each := _named(tool))]
                return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": named}}
        if not (one := _named(choice)):
            raise InvalidRequest("tool_choice", "must name a function or a custom tool; hosted tools are not supported")
        return one


def flat_name(namespace: object, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and isinstance(namespace, str) else name


def _named(tool: object) -> Json | None:
    match tool:
        case {"type": "function" | "custom", "name": str(name), **others}:
            return {"function": {"name": flat_name(others.get("namespace"), name)}}
    return None


def _read_tools(field: str, tools: list[Any]) -> Iterator[tuple[Json, FlatTool]]:
    for index, given in enumerate(tools):
        match given:
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                note_dropped(shorten(kind, 40))
            case _:
                try:
                    yield given, FlatTool.parse(given)
                except InvalidRequest as error:
                    raise InvalidRequest(
                        ".".join(filter(None, (field, str(index), error.field))), error.problem
                    ) from None


@functools.lru_cache(maxsize=256)
def note_dropped(kind: str) -> None:
    logger.info("Tools and items of the type %r are left out of prompts, since this server does not host them", kind)
