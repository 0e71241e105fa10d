"""A request in Anthropic's shape, and the conversation that it stands for."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from frontend.api.answering import AnswerOptions, Json, unseal
from protocol.chat.conversation import MAX_MESSAGES, Conversation
from protocol.chat.thinking import Effort
from protocol.chat.tools import MAX_TOOLS, ToolName
from protocol.config.media import ImageSource
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.grammar import Grammar, dump_schema

# Claude Code's. It changes from one request to the next, at the very start of the prompt.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NEEDS = {
    "text": "a text",
    "image": "a source of type base64 or url",
    "tool_use": "an id, a name and an input",
    "tool_result": "a tool_use_id, and as its content a string or blocks",
}


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Json], Field(fail_fast=True), BeforeValidator(_as_blocks, str | list[Json])]


class InputMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class ToolDefinition(Schema):
    type: str = "custom"  # any other runs on Anthropic's servers, or has a schema that only their models know
    name: ToolName
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class ToolPolicy(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingPolicy(Schema):
    type: str = "disabled"
    budget_tokens: Annotated[NonNegativeInt, Field(lt=2**31)] | None = None
    display: str | None = None


class OutputFormat(Schema):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Schema):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesOptions(AnswerOptions):
    names: ClassVar = {"stop": "stop_sequences"}

    stop: generation.OptionalStops = Field([], alias="stop_sequences")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where the beta had it

    def to_grammar(self) -> Grammar | None:
        if not (asked := self.output_config.format or self.output_format):
            return super().to_grammar()
        field = "output_config.format"
        return Grammar(field=field, json_schema=dump_schema(field, asked.schema_)).checked()


class MessagesPrompt(Schema):
    model: str | None = None
    messages: list[InputMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field([])
    tools: list[ToolDefinition] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolPolicy = ToolPolicy()
    thinking: ThinkingPolicy = ThinkingPolicy()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = Field(default_factory=dict)

    def to_conversation(self) -> Conversation:
        system = [part for place, block in enumerate(self.system) for part in _read_part(f"system.{place}", block)]
        texts = [text for part in system if isinstance(part, str) and (text := _BILLING_LINE.sub("", part))]
        messages = [*[{"role": "system", "content": texts}] * bool(texts), *self._turns()]
        is_continued = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        if is_continued and len(messages) > 1 and not any(messages[-1]["content"]):
            messages, is_continued = messages[:-1], False
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InvalidRequest("tool_choice.name", "is required with the type tool")
        functions = (
            {"name": each.name, "description": each.description, "parameters": each.input_schema, "strict": each.strict}
            for each in self.tools
            if each.type == "custom"
        )
        modes = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return Conversation.read(
            {
                "messages": messages,
                "continue_final_message": is_continued,
                "tools": [{"function": function} for function in functions],
                "tool_choice": modes.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "enable_thinking": self.thinking.type != "disabled",
                "reasoning_effort": self.output_config.effort,
                "thinking_token_budget": self.thinking.budget_tokens,
                "chat_template_kwargs": self.chat_template_kwargs,
            }
        )

    def _turns(self) -> Iterator[Json]:
        """Neighbours of one role are one turn. The results in it are turns of their own, which come first."""
        for role, run in groupby(enumerate(self.messages), key=lambda pair: pair[1].role):
            turn: Json = {"role": role, "content": [], "tool_calls": []}
            thoughts, has_results = [], False
            for field, block in (
                (f"messages.{at}.content.{i}", b) for at, each in run for i, b in enumerate(each.content)
            ):
                match block:
                    case {"type": "thinking", "thinking": str(text)}:
                        thoughts.append(text or unseal(block.get("signature")))
                    case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                        turn["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})
                    case {"type": "tool_result", "tool_use_id": str()}:
                        has_results = True
                        yield _read_result(field, block)
                    case _:
                        turn["content"] += _read_part(field, block)
            if turn["content"] or not has_results:
                yield turn | {"reasoning_content": "\n\n".join(thoughts)}


class MessagesRequest(MessagesPrompt, MessagesOptions):
    """For the OpenAPI document."""

    max_tokens: PositiveInt


def _read_result(field: str, block: Json) -> Json:
    blocks = _as_blocks(block.get("content") or [])
    if not isinstance(blocks, list):
        raise InvalidRequest(field, f"a block of type tool_result needs {_NEEDS['tool_result']}")
    parts = [part for place, each in enumerate(blocks) for part in _read_part(f"{field}.content.{place}", each)]
    failure = ["The call failed:"] if block.get("is_error") else []
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": failure + parts}


def _read_part(field: str, block: Any) -> list[str | ImageSource]:
    """Nothing for a kind of block that we do not know, since histories come from other servers too."""
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [text]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [ImageSource(field, f"data:;base64,{data}")]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [ImageSource(field, url)]
        case {"type": "document"}:
            return ["(a document, which this model cannot read)"]
        case {"type": str(kind)} if kind in _NEEDS:
            raise InvalidRequest(field, f"a block of type {kind} needs {_NEEDS[kind]}")
        case {"type": str()}:
            return []
    raise InvalidRequest(field, "must be a block with a type")
