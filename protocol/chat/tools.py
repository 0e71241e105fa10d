"""The tools that a chat offers: which of them the answer may call, and in what form."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from protocol.chat.tool_parser import PLAIN_JSON, ToolFormat
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema
from protocol.wire.grammar import Grammar, dump_schema

MAX_TOOLS = 512

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def arguments_schema(self) -> str:
        return dump_schema("tools", {"type": "object"} | (self.parameters or _NO_ARGUMENTS))


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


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

    def plan(self, own_format: ToolFormat | None, grammar: Grammar | None) -> "ToolUse | None":
        """`own_format` is how the model writes calls unforced. `grammar` binds any other answer."""
        functions = {tool.function.name: tool.function for tool in self.tools}

        def offered(tool: NamedTool) -> Function:
            if (name := tool.function.name) not in functions:
                raise InvalidRequest("tool_choice", f"{shorten(name)!r} is not among the tools")
            return functions[name]

        if isinstance(mode := self.tool_choice, NamedTool):
            function = offered(mode)
            forced = Grammar(field="tools", json_schema=function.arguments_schema).checked()
            return ToolUse(PLAIN_JSON, [function.name], forced, only=function.name)
        if isinstance(mode, ToolSubset):
            functions = {tool.function.name: offered(tool) for tool in mode.allowed_tools.tools}
            mode = mode.allowed_tools.mode
        if not functions:
            if mode == "required":
                raise InvalidRequest("tool_choice", "is required, but there are no tools")
            return None
        most = None if self.parallel_tool_calls else 1
        if mode == "auto" and not grammar:
            if not own_format:
                raise InvalidRequest(
                    "tool_choice", "auto needs the model's format for calls; set option.tool_call_parser"
                )
            return ToolUse(own_format, list(functions), None, most=most)
        calls = tuple((name, function.arguments_schema) for name, function in functions.items())
        otherwise = grammar if grammar and mode == "auto" else Grammar(field="tools")
        either = otherwise.model_copy(update={"calls": calls, "allows_several_calls": self.parallel_tool_calls})
        return ToolUse(PLAIN_JSON, list(functions), either.checked(), most=most)


@dataclass(frozen=True)
class ToolUse:
    """How an answer is held to the tools, and how its calls are read."""

    form: ToolFormat
    names: list[str]
    grammar: Grammar | None
    only: str | None = None
    most: int | None = None
