"""Requests in OpenAI's shape."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import NonNegativeInt, field_validator

from protocol.chat.options import GenerationOptions
from protocol.chat.pipeline import ChatOptions
from protocol.errors import InvalidRequest
from protocol.json.schema import as_batch
from protocol.wire.generation import UNLIMITED, ModelLimits, TopLogprobs, minus_one_is_unlimited
from protocol.wire.model_info import ModelInfo

MAX_PROMPTS = 256

# Fields that would change the answer, with the value that does not. Any other is refused rather than ignored.
_NOT_SUPPORTED = {"use_beam_search": False}


class OpenAiOptions(GenerationOptions):
    """What OpenAI's API refuses beyond our own limits, in completions and chats alike."""

    model: str | None = None
    echo: bool = False
    suffix: str = ""

    @classmethod
    def read(cls, fields: dict[str, Any], model: ModelInfo) -> Self:
        for name, neutral in _NOT_SUPPORTED.items():
            if fields.get(name) not in (None, neutral):
                raise InvalidRequest(name, "is not supported")
        body = super().read(fields, model)
        for is_wrong, field, problem in (
            *body._own_rules(),
            (body.stream_options and not body.stream, "stream_options", "needs stream to be true"),
            (UNLIMITED != body.max_tokens < body.min_tokens, "min_tokens", "must be at most max_tokens"),
            ((body.best_of or body.n) < body.n, "best_of", "must be at least n"),
            (body.sequences > body.n and body.stream, "best_of", "must equal n in a stream"),
        ):
            if is_wrong:
                raise InvalidRequest(field, problem)
        return body

    def _own_rules(self) -> list[tuple[object, str, str]]:
        raise NotImplementedError


class Completion(OpenAiOptions):
    names: ClassVar = {"top_logprobs": "logprobs"}

    prompt: list[Any]  # of strings, or of id lists
    max_tokens: Annotated[NonNegativeInt, minus_one_is_unlimited] = 16
    logprobs: TopLogprobs | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        if len(prompts := as_batch(prompt)) > MAX_PROMPTS:
            raise ValueError(f"has {len(prompts)} prompts; the limit is {MAX_PROMPTS}")
        return prompts

    def check_limits(self, limits: ModelLimits, prompts: int = 1) -> None:
        super().check_limits(limits, len(self.prompt))

    def _own_rules(self) -> list[tuple[object, str, str]]:
        has_ids = not all(isinstance(each, str) for each in self.prompt)
        return [
            (self.max_tokens == 0 and not self.echo, "max_tokens", "must be at least 1 without echo"),
            (self.suffix and (self.echo or has_ids), "suffix", "cannot be combined with echo or with token ids"),
        ]


class OpenAiChat(ChatOptions, OpenAiOptions):
    """The messages are read apart, as a `Conversation`."""

    def _own_rules(self) -> list[tuple[object, str, str]]:
        return [
            (self.top_logprobs and not self.logprobs, "top_logprobs", "needs logprobs to be true"),
            (self.echo, "echo", "is not supported in a chat"),
            (self.suffix, "suffix", "is not supported in a chat"),
        ]
