"""Turn a conversation into a prompt, with the model's chat template."""

import contextlib
import datetime
import json
import re
from functools import cached_property, lru_cache
from typing import Any, Literal, NoReturn, Self

import jinja2
import jinja2.ext
import jinja2.sandbox
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_serializer, field_validator, model_validator

from protocol.errors import InvalidRequest, shorten
from protocol.images import ImageSource
from protocol.schema import Schema, parse_json
from protocol.settings import JsonLimits
from protocol.text.tool_calls import TOOL_FORMATS
from protocol.text.tools import ToolOffer, detect_format, spell_out

MAX_MESSAGES = 10_000

_ARGUMENT_LIMITS = JsonLimits(max_json_values=2**16)
_UNFINISHED = "ROLLSERVE_CONTINUES_HERE"


Parts = list[dict[str, str]]  # as templates know them, and an image also has its `url`


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_calls` and more

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts = ""

    @model_validator(mode="after")
    def _parse_arguments(self) -> Self:
        """On the wire a call's arguments are JSON text, but templates expect the object."""
        extra = self.model_extra or {}
        if (calls := extra.get("tool_calls")) == []:
            del extra["tool_calls"]  # Llama's template takes the key alone for a call
        for call in calls if isinstance(calls, list) else ():
            with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                call["function"]["arguments"] = parse_json(call["function"]["arguments"].encode(), _ARGUMENT_LIMITS)
        return self

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _read_parts(cls, content: Any, info: ValidationInfo) -> Any:
        """Parts that are all text become one string."""
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of parts")
        parts = list(map(_read_part, content))
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        if info.data.get("role") != "user":
            raise ValueError("only a message of the user can hold an image")
        return parts

    @field_serializer("content")
    def _leave_urls_out(self, content: str | Parts) -> str | Parts:
        return (
            content if isinstance(content, str) else [{"type": "image"} if "url" in part else part for part in content]
        )


def _read_part(part: object) -> dict[str, str]:
    match part:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image", "url": url}
    raise ValueError("each part must be of type text with a text, or of type image_url with an image_url.url")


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
        return conversation

    @property
    def images(self) -> list[ImageSource]:
        return [
            ImageSource(f"messages.{index}.content.{place}", part["url"])
            for index, message in enumerate(self.messages)
            for place, part in enumerate(message.content if isinstance(message.content, list) else ())
            if "url" in part
        ]

    def as_dicts(self) -> list[dict[str, Any]]:
        """Templates know no `developer`, which is OpenAI's newer name for `system`."""
        return [each.model_dump() | {"role": each.role.replace("developer", "system")} for each in self.messages]


class ChatTemplate(BaseModel):
    """A template comes with the model, so it runs in Jinja's sandbox."""

    source: str | None = None
    special_tokens: dict[str, str] = {}  # as in {"bos_token": "<s>"}
    tool_call_parser: str | None = None  # the operator's choice
    takes_parts: bool = False  # a vision-language model's expects each content as a list

    @cached_property
    def knows_tools(self) -> bool:
        return bool(re.search(r"\btools\b", self.source or ""))

    @property
    def tool_format(self) -> str | None:
        if self.tool_call_parser in TOOL_FORMATS:
            return self.tool_call_parser
        return detect_format(self.source or "") if self.knows_tools else "hermes"

    def render(self, conversation: Conversation) -> str:
        """The result holds its own special tokens, so the tokenizer must add none."""
        if self.source is None:
            raise InvalidRequest("messages", "the model has no chat template; set option.chat_template")
        try:
            text = _compile(self.source).render(
                self.special_tokens | conversation.chat_template_kwargs | self._given(conversation)
            )
            return text[: text.rindex(_UNFINISHED)] if conversation.continue_final_message else text
        except Exception as error:  # a template can raise anything on input that it did not expect
            raise InvalidRequest("messages", f"the chat template failed: {shorten(str(error), 300)}") from None

    def _given(self, conversation: Conversation) -> dict[str, Any]:
        messages = conversation.as_dicts()
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools]
        if tools and not self.knows_tools:
            messages = spell_out(messages, tools)
        if conversation.continue_final_message:
            messages[-1]["content"] += (
                _as_parts(_UNFINISHED) if isinstance(messages[-1]["content"], list) else _UNFINISHED
            )
        if self.takes_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        prompts = conversation.add_generation_prompt and not conversation.continue_final_message
        # Some templates ask whether `tools` is none, which an undefined name is not.
        offered = tools or conversation.chat_template_kwargs.get("tools")
        return {"messages": messages, "add_generation_prompt": prompts, "tools": offered}


def _as_parts(content: str | Parts) -> Parts:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes HTML, which models were not trained on.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return environment.from_string(source)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
