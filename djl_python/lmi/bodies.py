"""The bodies that the built-in handler takes: LMI's own, a conversation, and Bedrock's."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AliasChoices, Field, PositiveInt

from djl_python.request_io import TextInput
from protocol import generation
from protocol.errors import InvalidRequest
from protocol.schema import Schema
from protocol.text.chat import Conversation

_REST_OF_THE_CONTEXT = 2**31
# Fields of a chat body that LMI's parameters know by the same name.
_SHARED_WITH_CHAT = (
    *("top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "n", "logit_bias", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class _Prompt(Schema):
    inputs: Any
    parameters: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False


class _Chat(Schema):
    max_new_tokens: PositiveInt = Field(
        _REST_OF_THE_CONTEXT, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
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


def read_chat(fields: dict[str, Any], render: Callable[[Conversation], str], configured_format: object) -> TextInput:
    conversation, body = Conversation.read(fields), _Chat.parse(fields)
    if fields.get("response_format") not in (None, {"type": "text"}):
        raise InvalidRequest("response_format", "is not supported")
    streamed = "sse_chat" if configured_format in ("sse", "sse_chat") else "jsonlines_chat"
    return TextInput(
        input_text=render(conversation),
        parameters=body.model_dump()
        | {name: fields[name] for name in _SHARED_WITH_CHAT if fields.get(name) is not None},
        server_parameters={"add_special_tokens": False},
        is_chat=True,
        output_formatter=None if callable(configured_format) else streamed if body.stream else "json_chat",
    )


def read_bedrock(fields: dict[str, Any]) -> TextInput:
    body = _Bedrock.parse(fields)
    parameters = body.model_dump(exclude={"prompt"})
    return TextInput(
        input_text=body.prompt, parameters=parameters, output_formatter="3p_stream" if body.stream else "3p"
    )
