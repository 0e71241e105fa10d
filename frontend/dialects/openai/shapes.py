"""OpenAI's replies, for the OpenAPI document."""

from typing import Literal

from pydantic import create_model

from frontend.dialects.framing import Shape
from frontend.dialects.openai.schema import Chat
from protocol.text.chat import Conversation

ChatCompletion = create_model("ChatCompletion", __base__=(Chat, Conversation))


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int | None = None
    total_tokens: int


class _Envelope(Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage | None = None


class _Choice(Shape):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionReply(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatLogprob(Shape):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["ChatLogprob"] | None = None


class FunctionCall(Shape):
    name: str | None = None
    arguments: str


class ToolCall(Shape):
    """In a stream it has an `index`, and only its first delta has the `id`, the `type` and the name."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class AssistantMessage(Shape):
    role: Literal["assistant"] | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(_Choice):
    """A stream has `delta` in place of `message`."""

    message: AssistantMessage | None = None
    delta: AssistantMessage | None = None
    logprobs: dict[Literal["content"], list[ChatLogprob]] | None


class ChatReply(_Envelope):
    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class ModelCard(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None


class ModelList(Shape):
    object: Literal["list"]
    data: list[ModelCard]


class Embedding(Shape):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(Shape):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class TokenList(Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class TokenizerInfo(Shape):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
