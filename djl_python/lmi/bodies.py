"""The bodies that the built-in handler takes: LMI's own, a conversation, OpenAI's completion, and Bedrock's."""

from typing import Any

from pydantic import Field, PositiveInt

from djl_python.request_io import TextInput
from protocol.chat.conversation import Conversation
from protocol.chat.options import GenerationOptions
from protocol.chat.pipeline import Chat, ChatOptions
from protocol.chat.template.prompt import render_prompt
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.lmi import LmiParameters
from protocol.wire import generation
from protocol.wire.model_info import ModelInfo

_ALWAYS_GIVEN = {"max_tokens", "temperature", "logprobs", "top_logprobs", "stream"}


class _PromptBody(Schema):
    inputs: Any
    parameters: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False


class _CompletionBody(GenerationOptions):
    prompt: Any
    max_tokens: PositiveInt = 16
    logprobs: generation.TopLogprobs | None = None
    echo: bool = False
    suffix: str = ""


class _Bedrock(Schema):
    prompt: str
    max_new_tokens: PositiveInt = Field(512, validation_alias="max_gen_len")
    temperature: generation.Temperature = 0.5
    top_p: generation.Share = 0.9
    stream: bool = False


def read_prompt(fields: dict[str, Any]) -> TextInput:
    body = _PromptBody.parse(fields)
    parameters = {key: value for key, value in body.parameters.items() if value is not None}
    return TextInput(input_text=body.inputs, parameters=parameters | {"stream": body.stream})


def read_completion(fields: dict[str, Any], model: ModelInfo | None, configured_format: object) -> TextInput:
    """Formatters read one text, so the rest of OpenAI's API is left to its own route."""
    body = _CompletionBody.read(fields, model) if model else _CompletionBody.parse(fields)
    prompt = body.prompt[0] if isinstance(body.prompt, list) and len(body.prompt) == 1 else body.prompt
    for field, is_refused, what in (
        ("prompt", not isinstance(prompt, str), "token ids and several prompts"),
        ("suffix", body.suffix, "a suffix"),
        ("echo", body.echo and body.logprobs is not None, "the logprobs of a prompt"),
    ):
        if is_refused:
            raise InvalidRequest(field, f"only /v1/completions takes {what}")
    parameters = _as_lmi_parameters(fields, GenerationOptions, body, model) | {"echo": body.echo}
    if body.logprobs is not None:
        parameters |= {"logprobs": True, "top_n_tokens": body.logprobs}
    name = "jsonlines_openai" if body.stream else "json_openai"
    return TextInput(
        input_text=prompt, parameters=parameters, output_formatter=None if callable(configured_format) else name
    )


def _as_lmi_parameters(
    fields: dict[str, Any], kind: type[GenerationOptions], options: GenerationOptions, model: ModelInfo | None
) -> dict[str, Any]:
    """Formatters and backends see OpenAI's options under LMI's names, and may change them."""
    given = {name: fields[name] for name in kind.model_fields if fields.get(name) is not None}
    given |= options.model_dump(include=_ALWAYS_GIVEN | set(model.sampling_defaults if model else ()))
    return {LmiParameters.model_fields[name].alias or name: value for name, value in given.items() if value is not None}


def read_chat(fields: dict[str, Any], model: ModelInfo | None, tokenizer: Any, configured_format: object) -> TextInput:
    """`model` and `tokenizer` are our engine's. Another backend has no model, and transformers' tokenizer."""
    conversation = Conversation.read(fields)
    options = ChatOptions.read(fields, model) if model else ChatOptions.parse(fields)
    chat = model and Chat(conversation, options, model)
    prompt = model and render_prompt(model, conversation, tokenizer)
    streamed = "sse_chat" if configured_format in ("sse", "sse_chat") else "jsonlines_chat"
    return TextInput(
        input_text=prompt.text if prompt else _render_with(tokenizer, conversation, options),
        parameters=_as_lmi_parameters(fields, ChatOptions, options, model),
        server_parameters={"add_special_tokens": options.add_special_tokens},
        is_chat=True,
        chat=prompt and (chat, prompt),
        images=prompt.images if prompt else [],
        tool_use=chat.plan_answer(prompt) if chat and prompt else None,
        output_formatter=None if callable(configured_format) else streamed if options.stream else "json_chat",
    )


def _render_with(tokenizer: Any, conversation: Conversation, options: ChatOptions) -> str:
    if images := conversation.images("user") + conversation.images("tool"):
        raise InvalidRequest(images[0].field, "images are not supported by this handler")
    if (grammar := options.to_grammar()) or conversation.tools:
        raise InvalidRequest(grammar.field if grammar else "tools", "is not supported by this handler")
    if tokenizer is None:
        raise InvalidRequest("messages", "the handler has no tokenizer to render a conversation with")
    keywords = conversation.chat_template_kwargs | {
        "add_generation_prompt": conversation.starts_new_turn,
        "continue_final_message": conversation.continue_final_message,
    }
    turns = [message.as_turn("messages") for message in conversation.messages]
    return str(tokenizer.apply_chat_template(turns, tokenize=False, **keywords))


def read_bedrock(fields: dict[str, Any]) -> TextInput:
    body = _Bedrock.parse(fields)
    parameters = body.model_dump(exclude={"prompt"})
    return TextInput(
        input_text=body.prompt, parameters=parameters, output_formatter="3p_stream" if body.stream else "3p"
    )
