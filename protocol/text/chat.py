"""Turn a conversation into a prompt, with the model's chat template."""

import datetime
import json
from functools import cached_property
from typing import Any, Literal, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from pydantic import BaseModel, ConfigDict, Field, field_validator

from protocol.errors import InvalidRequest, shorten
from protocol.schema import Schema

MAX_MESSAGES = 10_000


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_calls` and more

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)


class Conversation(Schema):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Conversation":
        if fields.get("tools") and fields.get("tool_choice") != "none":
            raise InvalidRequest("tools", "tool calls are not supported")
        for name in ("continue_final_message", "chat_template"):
            if fields.get(name):
                raise InvalidRequest(name, "is not supported")
        return cls.parse(fields)

    def as_dicts(self) -> list[dict[str, Any]]:
        """Templates know no `developer`, which is OpenAI's newer name for `system`."""
        return [each.model_dump() | {"role": each.role.replace("developer", "system")} for each in self.messages]


class ChatTemplate(BaseModel):
    """A template comes with the model, so it runs in Jinja's sandbox."""

    source: str | None = None
    special_tokens: dict[str, str] = {}  # as in {"bos_token": "<s>"}

    def render(self, conversation: Conversation) -> str:
        """The result holds its own special tokens, so the tokenizer must add none."""
        if self.source is None:
            raise InvalidRequest("messages", "the model has no chat template; set option.chat_template")
        given = {"messages": conversation.as_dicts(), "add_generation_prompt": conversation.add_generation_prompt}
        try:
            return self._compiled.render(self.special_tokens | conversation.chat_template_kwargs | given)
        except Exception as error:  # a template can raise anything on input that it did not expect
            raise InvalidRequest("messages", f"the chat template failed: {shorten(str(error), 300)}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        # Jinja's own filter escapes HTML, which models were not trained on.
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
        return environment.from_string(self.source or "")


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
