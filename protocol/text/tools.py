"""The tools that a chat offers: how the model is told of them, and how its answer is held to them and read."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from protocol.errors import InvalidRequest, shorten
from protocol.grammar import Grammar, dump_schema
from protocol.schema import Schema
from protocol.text.tool_calls import PLAIN_JSON, TOOL_FORMATS, ToolCallReader, ToolFormat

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

    def plan(self, own_format: str | None, grammar: Grammar | None) -> "ToolUse | None":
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
            if own_format not in TOOL_FORMATS:
                raise InvalidRequest(
                    "tool_choice", "auto needs the model's format for calls; set option.tool_call_parser"
                )
            return ToolUse(TOOL_FORMATS[own_format], list(functions), None, most=most)
        calls = tuple((name, function.arguments_schema) for name, function in functions.items())
        otherwise = grammar if grammar and mode == "auto" else Grammar(field="tools")
        either = otherwise.model_copy(update={"calls": calls, "allows_several_calls": self.parallel_tool_calls})
        return ToolUse(PLAIN_JSON, list(functions), either.checked(), most=most)


@dataclass(frozen=True)
class ToolUse:
    form: ToolFormat
    names: list[str]
    grammar: Grammar | None
    only: str | None = None
    most: int | None = None

    def reader(self, id_seed: str) -> ToolCallReader:
        return ToolCallReader(self.form, self.names, id_seed, self.only, self.most)

    def finish_reason(self, reader: ToolCallReader, reason: str | None) -> str | None:
        return "tool_calls" if reader.calls and not self.only and reason not in (None, "length") else reason


def detect_format(template: str) -> str | None:
    """From a chat template that knows of tools."""
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else "hermes"  # those are XML in its tags
    if "[TOOL_CALLS]" in template:
        return "mistral"
    return "llama3_json" if "<|start_header_id|>" in template else None


def spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows nothing of tools: write them, and earlier calls, into the messages as Hermes does."""
    spelled = [dict(message) for message in messages]
    for message in spelled:
        for call in message.pop("tool_calls", None) or []:
            text = json.dumps(call["function"], ensure_ascii=False)
            message["content"] = f"{message['content']}\n<tool_call>\n{text}\n</tool_call>".lstrip()
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = (
        f"These tools are at your disposal:\n{listed}\n"
        'To use one, answer with <tool_call>\n{"name": "its name", "arguments": {...}}\n</tool_call>'
    )
    if spelled[0]["role"] != "system":
        return [{"role": "system", "content": offer}, *spelled]
    return [spelled[0] | {"content": f"{spelled[0]['content']}\n\n{offer}"}, *spelled[1:]]
