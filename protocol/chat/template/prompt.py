"""Turn a conversation into a prompt, with the model's chat template."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from protocol.chat.conversation import Conversation, Turn
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.formats.thoughts import THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup
from protocol.chat.template.history import arrange, take_images
from protocol.chat.template.probe import traits_of
from protocol.chat.template.repair import Tools, join_contents, repair
from protocol.chat.template.sandbox import compile_template
from protocol.chat.template.traits import Traits
from protocol.config.media import ImageSource
from protocol.errors import InvalidRequest, shorten
from protocol.json.limits import count_characters
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import MAX_CHARACTERS_PER_TOKEN
from protocol.wire.model_info import ModelInfo

_UNFINISHED = "ROLLSERVE_CONTINUES_HERE"


class Prompt(NamedTuple):
    text: str  # it holds its own special tokens, so the tokenizer must add none
    images: list[ImageSource]
    markup: Markup  # of the answer that follows


def encode_prompt(
    model: ModelInfo, conversation: Conversation, adds_special: bool, tokenizer: Tokenizer
) -> tuple[Prompt, list[int]]:
    """The prompt comes back without its text, which may be large."""
    prompt = render_prompt(model, conversation, tokenizer)
    model.check_text(conversation.field, prompt.text)
    return prompt._replace(text=""), tokenizer.encode_with_breaks(prompt.text, adds_special)


def check_size(model: ModelInfo, conversation: Conversation) -> None:
    if (images := conversation.images("user")) and not model.image_placeholder:
        raise InvalidRequest(images[0].field, "this model takes no images")
    if model.image_placeholder:
        model.image_limits.check(images + conversation.images("tool"))
    limit = model.max_model_len * MAX_CHARACTERS_PER_TOKEN
    if count_characters(conversation.shown(), limit) > limit:
        raise model.too_long(conversation.field, f"has more than {limit} characters", "too many characters")


def render_prompt(model: ModelInfo, conversation: Conversation, tokenizer: Tokenizer) -> Prompt:
    check_size(model, conversation)  # first, since copying megabytes into a prompt would hold the GIL
    if (source := (template := model.chat_template).source) is None:
        raise InvalidRequest(conversation.field, "the model has no chat template; set option.chat_template")
    traits = traits_of(model)
    variables = template.special_tokens | conversation.template_variables(traits.efforts)
    if variables.get("enable_thinking") is not False:
        traits = traits._replace(blank_thought="")
    structure = source + "".join(TOOL_FORMATS[traits.tool_format].patterns)
    as_text = functools.partial(tokenizer.control.as_text, structure=structure)
    turns, images = take_images(arrange(conversation, bool(model.image_placeholder), as_text))
    if conversation.continue_final_message:
        turns[-1] = turns[-1] | {"content": join_contents(turns[-1]["content"], _UNFINISHED, "")}

    first_error = None
    for attempt in _attempts(turns, conversation, traits, as_text):
        try:
            text = compile_template(source).render(variables | _variables(conversation, *attempt))
            text = text[: text.rindex(_UNFINISHED)] if conversation.continue_final_message else text
        except Exception as error:  # a template can raise anything on input that it did not expect
            first_error = first_error or error
        else:
            return Prompt(text, images, _markup_after(text, conversation, traits).with_tokens(tokenizer.control))
    raise InvalidRequest(conversation.field, f"the chat template failed: {shorten(str(first_error), 300)}")


def _attempts(
    turns: list[Turn], conversation: Conversation, traits: Traits, as_text: Callable[[str], str]
) -> Iterator[tuple[list[Turn], Tools, Traits]]:
    """No probe foresees all that a template may refuse, so each attempt asks less of it than the one before."""
    tools = [tool.as_shown() for tool in conversation.tools]
    for each in (traits, traits.with_plain_turns()):
        yield turns, tools, each
        if tools and each.tools_go == "to_variable":
            yield turns, [tool.as_shown(is_filled_in=True) for tool in conversation.tools], each
            yield turns, tools, each._replace(tools_go="to_system_text")
        turns = [
            {key: as_text(value) if isinstance(value, str) else value for key, value in turn.items()} for turn in turns
        ]


def _variables(conversation: Conversation, turns: list[Turn], tools: Tools, traits: Traits) -> dict[str, Any]:
    listed = tools if traits.tools_go == "to_variable" else None
    return {
        "messages": repair(turns, tools, traits, conversation.instruction),
        "add_generation_prompt": conversation.starts_new_turn,
        # Some templates ask whether `tools` is none, which an undefined name is not.
        "tools": listed or conversation.chat_template_kwargs.get("tools"),
        **({"xml_tools": listed} if listed else {}),
    }


def _markup_after(prompt: str, conversation: Conversation, traits: Traits) -> Markup:
    """Only the turn that the answer belongs to can open or close its thought."""
    markup = Markup(traits.tool_format if conversation.tools else "", traits.thought_format)
    if not (row := THOUGHT_FORMATS.get(traits.thought_format)):
        return markup
    begun = conversation.messages[-1].content if conversation.continue_final_message else ""
    if isinstance(begun, str) and begun.strip():
        is_open = max(map(begun.rfind, row.opening)) > max(map(begun.rfind, row.closing))
        is_closed = not is_open
    else:
        is_open, is_closed = (prompt[-256:].rstrip().endswith(each) for each in (row.opening, row.closing))
    return markup._replace(
        thought_format="" if is_closed and not row.has_channels else markup.thought_format, is_in_thought=is_open
    )
