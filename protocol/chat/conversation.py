"""A conversation: its messages and tools, from the forms that clients send to the one that templates know."""

import contextlib
from typing import Any, Literal

from pydantic import ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from protocol.chat.thinking import Thinking
from protocol.chat.tools import ToolOffer
from protocol.config.media import ImageSource
from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest, shorten
from protocol.json.limits import count_values
from protocol.json.schema import Schema, parse_json

MAX_MESSAGES = 10_000
MAX_ARGUMENT_VALUES = 2**18  # in all earlier calls of a chat together
THOUGHT_KEYS = "reasoning_content", "reasoning", "thinking"  # clients send any, and templates read any

_THOUGHT_PARTS = "thinking", "redacted_thinking", "reasoning"
_JSON_LIMITS = JsonLimits()

Parts = list[dict[str, str]]  # as templates know them, and an image also has its `url`
Turn = dict[str, Any]  # a message as templates know it


class CalledFunction(Schema):
    name: str
    arguments: Any = None  # JSON text on the wire, and an object once the conversation is read


class EarlierCall(Schema):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    id: str | None = None
    type: str = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_function_call(cls, call: Any) -> Any:
        match call:
            case {"custom": {"name": name, "input": text}, **others}:
                return others | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
            case {"name": _} if "function" not in call:  # as transformers' templates take it
                return call | {"function": call}
        return call


class Message(Schema):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)  # templates may read more

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts = ""
    thought: str = Field("", validation_alias="reasoning_content")
    name: str | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _to_current_form(cls, fields: Any) -> Any:
        """OpenAI's types also allow `function_call` with its role, and a refusal. A thought has many places."""
        if not isinstance(fields, dict):
            return fields
        fields = dict(fields)
        if fields.get("role") == "function":
            fields["role"] = "tool"
        if not fields.get("content") and isinstance(fields.get("refusal"), str):
            fields["content"] = fields["refusal"]
        if not fields.get("tool_calls") and (function := fields.pop("function_call", None)):
            fields["tool_calls"] = [{"function": function}]
        parts = fields["content"] if isinstance(fields.get("content"), list) else ()
        thoughts = *(fields.pop(key, None) for key in THOUGHT_KEYS), "".join(map(_read_thought, parts))
        return fields | {"reasoning_content": next((each for each in thoughts if each and isinstance(each, str)), "")}

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _read_parts(cls, content: Any, info: ValidationInfo) -> Any:
        """Parts that are all text become one string."""
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of parts")
        parts = [part for part in map(_read_part, content) if part]
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        if info.data.get("role") not in ("user", "tool"):
            raise ValueError("only a message of the user or a tool can hold an image")
        return parts

    def as_turn(self, field: str) -> Turn:
        """`field` is the message's. Templates know no `developer`, and take the key `tool_calls` alone for a call."""
        turn = {key: value for key, value in self if value is not None and key not in ("thought", "tool_calls")}
        turn |= {"role": self.role.replace("developer", "system"), "content": self.located_content(field)}
        if self.role != "assistant":
            return turn
        calls = [dict(call) | {"function": dict(call.function)} for call in self.tool_calls]
        return (
            turn
            | dict.fromkeys(THOUGHT_KEYS if self.thought else (), self.thought)
            | ({"tool_calls": calls} if calls else {})
        )

    def located_content(self, field: str) -> str | Parts:
        """Each image has its `field`, for errors."""
        if isinstance(self.content, str):
            return self.content
        return [
            {"field": f"{field}.content.{place}"} | part if "url" in part else part
            for place, part in enumerate(self.content)
        ]


class Conversation(ToolOffer, Thinking):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    _field: str = PrivateAttr("messages")
    _instruction: str = PrivateAttr("")

    @classmethod
    def read(cls, fields: dict[str, Any], field: str = "messages") -> "Conversation":
        """`field` is what the dialect calls the messages."""
        if fields.get("chat_template"):
            raise InvalidRequest("chat_template", "is not supported")
        if fields.get("functions"):
            raise InvalidRequest("functions", "is not supported; send tools instead")
        conversation = cls.parse(fields | {"tools": None} if fields.get("tool_choice") == "none" else fields)
        if conversation.continue_final_message and fields.get("add_generation_prompt"):
            raise InvalidRequest("continue_final_message", "cannot be combined with add_generation_prompt")
        conversation._field = field
        conversation._parse_arguments()
        return conversation

    @property
    def field(self) -> str:
        return self._field

    @property
    def instruction(self) -> str:
        """What we add to the system turn."""
        return self._instruction

    def instruct(self, text: str) -> None:
        self._instruction = text

    @property
    def starts_new_turn(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    def images(self, role: str) -> list[ImageSource]:
        return [
            ImageSource(part["field"], part["url"])
            for index, message in enumerate(self.messages)
            if message.role == role and isinstance(parts := message.located_content(f"{self.field}.{index}"), list)
            for part in parts
            if "url" in part
        ]

    def shown(self) -> list[object]:
        """What a template may put into the prompt, uncopied."""
        said: list[object] = [self.chat_template_kwargs, *(vars(tool.function) for tool in self.tools)]
        for each in self.messages:
            said += each.thought, each.name, each.model_extra, [vars(call.function) for call in each.tool_calls]
            said.append(each.content if isinstance(each.content, str) else [part.get("text") for part in each.content])
        return said

    def _parse_arguments(self) -> None:
        """Templates expect an object. A call that was cut short has none, and must not spoil every later turn."""
        room = MAX_ARGUMENT_VALUES
        for function in (call.function for message in self.messages for call in message.tool_calls):
            if isinstance(function.arguments, str):
                if (room := room - count_values(text := function.arguments.encode(), room)) < 0:
                    problem = f"the arguments of its tool calls hold more than {MAX_ARGUMENT_VALUES} values in all"
                    raise InvalidRequest(self.field, f"{problem}, which is the limit")
                with contextlib.suppress(InvalidRequest):
                    function.arguments = parse_json(text, _JSON_LIMITS)
            if not isinstance(function.arguments, dict):
                function.arguments = {}


def _read_thought(part: object) -> str:
    match part:
        case {"type": "thinking" | "reasoning", "thinking": str(text)} | {
            "type": "thinking" | "reasoning",
            "text": str(text),
        }:
            return text
    return ""


def _read_part(part: object) -> dict[str, str] | None:
    """None for a thought. A dialect gives an image as its source, which knows where the request had it."""
    match part:
        case {"type": str(kind)} if kind in _THOUGHT_PARTS:
            return None
        case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case ImageSource(field, url):
            return {"type": "image", "url": url, "field": field}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image", "url": url}
        case {"type": str(kind)} if kind not in ("text", "image_url"):
            raise ValueError(f"a part of type {shorten(kind)!r} cannot be read; send text or an image_url")
    raise ValueError("each part must be of type text with a text, or of type image_url with an image_url.url")
