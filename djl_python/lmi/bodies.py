"""The bodies that the built-in handler takes: LMI's own, a conversation, and Bedrock's."""

from typing import Annotated, Any

from pydantic import AliasChoices, Field, PositiveInt

from djl_python.request_io import TextInput
from protocol import generation
from protocol.errors import InvalidRequest
from protocol.grammar import Constraints
from protocol.model_info import ModelInfo
from protocol.schema import Schema
from protocol.text.chat import Conversation

# Fields of a chat body that LMI's parameters know by the same name.
_SHARED_WITH_CHAT = (
    *("top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "n", "logit_bias", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *Constraints.model_fields,
)


class _Prompt(Schema):
    inputs: Any
    parameters: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False


class _Chat(Schema):
    max_new_tokens: Annotated[PositiveInt, generation.minus_one_is_unlimited] = Field(
        generation.UNLIMITED, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    logprobs: bool = False
    top_n_tokens: generation.TopLogprobs = Field(0, validation_alias="top_logprobs")
    stream: bool = False


class _Bedrock(Schema):
    prompt: str
    max_new_tokens: PositiveInt = Field(512, validation_alias="max_gen_len")
    temperature: generation.Temperature = 0.5
    top_p: generation.Share = 0.9
    stream: bool = False


def read_prompt(fields: dict[str, Any]) -> TextInput:
    body = _Prompt.parse(fields)
    parameters = {key: value for key, value in body.parameters.items() if value is not None}
    return TextInput(input_text=body.inputs, parameters=parameters | {"stream": body.stream})


def read_chat(fields: dict[str, Any], model: ModelInfo | None, tokenizer: Any, configured_format: object) -> TextInput:
    """`model` is our engine's. Another backend has only transformers' `tokenizer`."""
    conversation, body = Conversation.read(fields), _Chat.parse(fields)
    grammar = Constraints.parse(fields).to_grammar()
    if not model and conversation.images:
        raise InvalidRequest(conversation.images[0].field, "images are not supported by this handler")
    if not model and (grammar or conversation.tools):
        raise InvalidRequest(grammar.field if grammar else "tools", "is not supported by this handler")
    streamed = "sse_chat" if configured_format in ("sse", "sse_chat") else "jsonlines_chat"
    return TextInput(
        input_text=model.render_chat(conversation) if model else _render_with(tokenizer, conversation),
        parameters=body.model_dump()
        | {name: fields[name] for name in _SHARED_WITH_CHAT if fields.get(name) is not None},
        server_parameters={"add_special_tokens": False},
        is_chat=True,
        images=conversation.images,
        tool_use=conversation.plan(model.chat_template.tool_format, grammar) if model else None,
        output_formatter=None if callable(configured_format) else streamed if body.stream else "json_chat",
    )


def _render_with(tokenizer: Any, conversation: Conversation) -> str:
    if tokenizer is None:
        raise InvalidRequest("messages", "the handler has no tokenizer to render a conversation with")
    continues = conversation.continue_final_message
    ending = {
        "add_generation_prompt": conversation.add_generation_prompt and not continues,
        "continue_final_message": continues,
    }
    return str(
        tokenizer.apply_chat_template(
            conversation.as_dicts(), tokenize=False, **conversation.chat_template_kwargs | ending
        )
    )


def read_bedrock(fields: dict[str, Any]) -> TextInput:
    body = _Bedrock.parse(fields)
    parameters = body.model_dump(exclude={"prompt"})
    return TextInput(
        input_text=body.prompt, parameters=parameters, output_formatter="3p_stream" if body.stream else "3p"
    )
