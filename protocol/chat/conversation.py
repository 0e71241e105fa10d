"""A conversation: its messages and tools, from the forms that clients send to the one that templates know."""

import contextlib
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_serializer, field_validator, model_validator

from protocol.chat.tools import ToolOffer
from protocol.config.media import ImageSource
from protocol.config.settings import JsonLimits
from protocol.errors import InvalidRequest, shorten
from protocol.json.limits import count_values
from protocol.json.schema import Schema, parse_json

MAX_MESSAGES = 10_000
MAX_ARGUMENT_VALUES = 2**18  # in all earlier calls of a chat together

_THOUGHTS = "thinking", "redacted_thinking", "reasoning"  # parts of other servers' answers
_JSON_LIMITS = JsonLimits()

Parts = list[dict[str, str]]  # as templates know them, and an image also has its `url`


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_calls` and more

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts = ""

    @model_validator(mode="before")
    @classmethod
    def _to_current_form(cls, fields: Any) -> Any:
        """OpenAI's types also allow `function_call` with its role, calls of custom tools, and a refusal."""
        if not isinstance(fields, dict):
            return fields
        fields = dict(fields)
        if fields.get("role") == "function":
            fields["role"] = "tool"
        if not fields.get("content") and isinstance(fields.get("refusal"), str):
            fields["content"] = fields["refusal"]
        if not fields.get("tool_calls") and (function := fields.pop("function_call", None)):
            fields["tool_calls"] = [{"type": "function", "function": function}]
        if isinstance(calls := fields.get("tool_calls"), list):
            fields["tool_calls"] = list(map(_as_function_call, calls))
            if not calls:
                del fields["tool_calls"]  # Llama's template takes the key alone for a call
        return fields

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
        if info.data.get("role") != "user":
            raise ValueError("only a message of the user can hold an image")
        return parts

    @field_serializer("content")
    def content_without_urls(self, content: str | Parts) -> str | Parts:
        return (
            content if isinstance(content, str) else [{"type": "image"} if "url" in part else part for part in content]
        )


class Conversation(ToolOffer):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Conversation":
        if fields.get("chat_template"):
            raise InvalidRequest("chat_template", "is not supported")
        if fields.get("functions"):
            raise InvalidRequest("functions", "is not supported; send tools instead")
        conversation = cls.parse(fields | {"tools": None} if fields.get("tool_choice") == "none" else fields)
        if conversation.continue_final_message and fields.get("add_generation_prompt"):
            raise InvalidRequest("continue_final_message", "cannot be combined with add_generation_prompt")
        _parse_arguments(conversation.messages)
        return conversation

    @property
    def starts_new_turn(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def images(self) -> list[ImageSource]:
        return [
            ImageSource(f"messages.{index}.content.{place}", part["url"])
            for index, message in enumerate(self.messages)
            for place, part in enumerate(message.content if isinstance(message.content, list) else ())
            if "url" in part
        ]

    def shown(self) -> list[object]:
        """What a template may put into the prompt, uncopied."""
        said = [[each.content_without_urls(each.content), each.model_extra] for each in self.messages]
        return [*said, *(vars(tool.function) for tool in self.tools), self.chat_template_kwargs]

    def as_dicts(self) -> list[dict[str, Any]]:
        """Templates know no `developer`, which is OpenAI's newer name for `system`."""
        return [each.model_dump() | {"role": each.role.replace("developer", "system")} for each in self.messages]


def _parse_arguments(messages: list[Message]) -> None:
    """On the wire a call's arguments are JSON text, but templates expect the object. Other text stays as it is."""
    room = MAX_ARGUMENT_VALUES
    for message in messages:
        calls = (message.model_extra or {}).get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(arguments)} as function}:
                    text = arguments.encode() or b"{}"
                    if (room := room - count_values(text, room)) < 0:
                        problem = f"the arguments of its tool calls hold more than {MAX_ARGUMENT_VALUES} values in all"
                        raise InvalidRequest("messages", f"{problem}, which is the limit")
                    with contextlib.suppress(InvalidRequest):
                        call["function"] = function | {"arguments": parse_json(text, _JSON_LIMITS)}


def _as_function_call(call: Any) -> Any:
    """A copy, so that parsing its arguments leaves the request's body as it came."""
    match call:
        case {"custom": {"name": name, "input": text}, **others}:
            return others | {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
    return dict(call) if isinstance(call, dict) else call


def _read_part(part: object) -> dict[str, str] | None:
    """None for a thought, which templates leave out of earlier turns too."""
    match part:
        case str(text) | {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image", "url": url}
        case {"type": str(kind)} if kind in _THOUGHTS:
            return None
        case {"type": str(kind)} if kind not in ("text", "image_url"):
            raise ValueError(f"a part of type {shorten(kind)!r} cannot be read; send text or an image_url")
    raise ValueError("each part must be of type text with a text, or of type image_url with an image_url.url")
