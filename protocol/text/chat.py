"""Turn a conversation into a prompt, with the model's chat template."""

import datetime
import json
import re
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from pydantic import BaseModel, Field

from protocol.errors import InvalidRequest, shorten
from protocol.images import ImageSource
from protocol.text.history import Message, Parts, parse_arguments
from protocol.text.tool_calls import TOOL_FORMATS
from protocol.text.tools import ToolOffer, detect_format, spell_out

MAX_MESSAGES = 10_000

_UNFINISHED = "ROLLSERVE_CONTINUES_HERE"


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
        parse_arguments(conversation.messages)
        return conversation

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
