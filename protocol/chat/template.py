"""Turn a conversation into a prompt, with the model's chat template."""

import datetime
import json
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from protocol.chat.conversation import Conversation, Parts
from protocol.errors import InvalidRequest, shorten
from protocol.json.limits import count_characters
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import MAX_CHARACTERS_PER_TOKEN
from protocol.wire.model_info import ChatTemplate, ModelInfo

_UNFINISHED = "ROLLSERVE_CONTINUES_HERE"


def encode_prompt(model: ModelInfo, conversation: Conversation, adds_special: bool, tokenizer: Tokenizer) -> list[int]:
    model.check_text("messages", prompt := render_prompt(model, conversation))
    return tokenizer.encode(prompt, adds_special)


def check_size(model: ModelInfo, conversation: Conversation) -> None:
    if (images := conversation.images) and not model.image_placeholder:
        raise InvalidRequest(images[0].field, "this model takes no images")
    model.image_limits.check(images)
    limit = model.max_model_len * MAX_CHARACTERS_PER_TOKEN
    if count_characters(conversation.shown(), limit) > limit:
        raise model.too_long("messages", f"has more than {limit} characters")


def render_prompt(model: ModelInfo, conversation: Conversation) -> str:
    """The result holds its own special tokens, so the tokenizer must add none."""
    check_size(model, conversation)  # first, since copying megabytes into a prompt would hold the GIL
    if (template := model.chat_template).source is None:
        raise InvalidRequest("messages", "the model has no chat template; set option.chat_template")
    try:
        text = _compile(template.source).render(
            template.special_tokens | conversation.chat_template_kwargs | _variables(template, conversation)
        )
        return text[: text.rindex(_UNFINISHED)] if conversation.continue_final_message else text
    except Exception as error:  # a template can raise anything on input that it did not expect
        raise InvalidRequest("messages", f"the chat template failed: {shorten(str(error), 300)}") from None


def _variables(template: ChatTemplate, conversation: Conversation) -> dict[str, Any]:
    """The one place where a conversation is repaired to suit a template."""
    messages = conversation.as_dicts()
    tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools]
    if tools and not template.knows_tools:
        messages = _spell_out(messages, tools)
    if conversation.continue_final_message:
        messages[-1]["content"] += _as_parts(_UNFINISHED) if isinstance(messages[-1]["content"], list) else _UNFINISHED
    if template.takes_parts:
        messages = [message | {"content": _as_parts(message["content"])} for message in messages]
    # Some templates ask whether `tools` is none, which an undefined name is not.
    offered = tools or conversation.chat_template_kwargs.get("tools")
    return {"messages": messages, "add_generation_prompt": conversation.starts_new_turn, "tools": offered}


def _spell_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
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


def _as_parts(content: str | Parts) -> Parts:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    """A template comes with the model, so it runs in Jinja's sandbox."""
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
