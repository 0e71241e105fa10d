"""The tools that a chat offers, and which of them the answer may call."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from protocol.errors import InvalidRequest, shorten
from protocol.json.limits import count_characters
from protocol.json.schema import Schema
from protocol.wire.grammar import ANY_OBJECT, dump_schema

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=256)]

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)

    @property
    def arguments(self) -> dict[str, Any]:
        """Their schema."""
        return (self.parameters or _NO_ARGUMENTS) | {"type": "object"}


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function

    def as_shown(self, is_filled_in: bool = False) -> dict[str, Any]:
        """Some templates fail on a tool that leaves out what is optional."""
        shown = self.model_dump(exclude_none=True)
        if is_filled_in:
            function = shown["function"]
            function.setdefault("description", "")
            function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
        return shown


class NamedTool(Schema):
    function: Function


class AllowedTools(Schema):
    """The model is told of all tools, so that the prompt stays cached, but may call only these."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolSubset(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _kind_of_choice(choice: Any) -> str:
    """pydantic's own names for a union's branches have brackets too, by which they are left out of errors."""
    if not isinstance(choice, dict):
        return "choice[mode]"
    return "choice[subset]" if choice.get("type") == "allowed_tools" else "choice[tool]"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("choice[mode]")]
    | Annotated[NamedTool, Tag("choice[tool]")]
    | Annotated[ToolSubset, Tag("choice[subset]")],
    Discriminator(_kind_of_choice),
]


class ToolOffer(Schema):
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def plan(self) -> "ToolUse | None":
        functions = {tool.function.name: tool.function for tool in self.tools}

        def offered(tool: NamedTool) -> Function:
            if (name := tool.function.name) not in functions:
                raise InvalidRequest("tool_choice", f"{shorten(name)!r} is not among the tools")
            return functions[name]

        if isinstance(mode := self.tool_choice, NamedTool):
            return ToolUse({mode.function.name: offered(mode)}, must_call=True, allows_several=False, is_named=True)
        if isinstance(mode, ToolSubset):
            functions = {tool.function.name: offered(tool) for tool in mode.allowed_tools.tools}
            mode = mode.allowed_tools.mode
        if not functions and mode == "required":
            raise InvalidRequest("tool_choice", "is required, but there are no tools")
        return ToolUse(functions, mode == "required", self.parallel_tool_calls) if functions else None


class ToolUse(NamedTuple):
    """What an answer may call."""

    functions: dict[str, Function]
    must_call: bool = False
    allows_several: bool = True
    is_named: bool = False  # the request has chosen the tool

    def schemas(self, room: int) -> tuple[tuple[str, str], ...]:
        """Each tool's name and schema, as text. One that is not strict takes any object if `room` has run out."""
        texts = {name: dump_schema("tools", each.arguments) for name, each in self.functions.items() if each.strict}
        room -= sum(map(len, texts.values())) + len(ANY_OBJECT) * len(self.functions)
        for name, function in self.functions.items():
            may_fit = name not in texts and count_characters(function.arguments, room) <= room
            if may_fit and len(text := json.dumps(function.arguments)) <= room:
                texts[name], room = text, room - len(text)
        return tuple((name, texts.get(name, ANY_OBJECT)) for name in self.functions)
