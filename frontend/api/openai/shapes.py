"""OpenAI's replies, for the OpenAPI document."""

from typing import Literal

from pydantic import create_model

from frontend.api.openai.schema import OpenAiChat
from frontend.http.framing import ReplySchema
from protocol.chat.conversation import Conversation

ChatCompletion = create_model("ChatCompletion", __base__=(OpenAiChat, Conversation))


class Usage(ReplySchema):
    prompt_tokens: int
    completion_tokens: int | None = None
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int] | None = None
    completion_tokens_details: dict[Literal["reasoning_tokens"], int] | None = None


class _Envelope(ReplySchema):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | None = None


class _ChoiceFields(ReplySchema):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class CompletionLogprobs(ReplySchema):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_ChoiceFields):
    text: str
    logprobs: CompletionLogprobs | None


class TextReply(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatLogprob(ReplySchema):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["ChatLogprob"] | None = None


class FunctionCall(ReplySchema):
    name: str | None = None
    arguments: str


class ToolCall(ReplySchema):
    """In a stream it has an `index`, and only its first delta has the `id`, the `type` and the name."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class AssistantMessage(ReplySchema):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_ChoiceFields):
    """A stream has `delta` in place of `message`."""

    message: AssistantMessage | None = None
    delta: AssistantMessage | None = None
    logprobs: dict[Literal["content"], list[ChatLogprob]] | None


class ChatReply(_Envelope):
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class ModelCard(ReplySchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None


class ModelList(ReplySchema):
    object: Literal["list"]
    data: list[ModelCard]


class Embedding(ReplySchema):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(ReplySchema):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class TokenList(ReplySchema):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class TokenizerInfo(ReplySchema):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
