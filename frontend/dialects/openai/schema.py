"""Requests in OpenAI's shape, and the typed request that each stands for."""

import secrets
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, field_validator

from protocol import generation
from protocol.errors import InvalidRequest
from protocol.generation import UNLIMITED, GenerationRequest, ModelLimits, minus_one_is_unlimited
from protocol.grammar import Grammar
from protocol.model_info import ModelInfo
from protocol.schema import Schema, as_batch

MAX_PROMPTS = 256

# Fields that would change the answer, with the value that does not. Any other is refused rather than ignored.
_NOT_SUPPORTED = {"suffix": "", "use_beam_search": False}


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(generation.CommonFields):
    """The fields that completions and chats share."""

    alternatives_field: ClassVar[str]

    model: str | None = None
    max_tokens: int = UNLIMITED
    min_tokens: NonNegativeInt = 0
    best_of: generation.SequenceCount | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    seed: generation.Seed | None = None
    stop: generation.OptionalStops = Field(default_factory=list)
    ignore_eos: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    echo: bool = False
    stream_options: StreamOptions | None = None

    @property
    def sequences(self) -> int:
        return self.best_of or self.n

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token; None if logprobs are not wanted at all."""
        raise NotImplementedError

    @classmethod
    def read(cls, fields: dict[str, Any], model: ModelInfo) -> Self:
        for name, neutral in _NOT_SUPPORTED.items():
            if fields.get(name) not in (None, neutral):
                raise InvalidRequest(name, "is not supported")
        body = cls.parse(model.sampling_defaults | {key: value for key, value in fields.items() if value is not None})
        for is_wrong, field, problem in body._rules():
            if is_wrong:
                raise InvalidRequest(field, problem)
        body.check_limits(model)
        return body

    def check_limits(self, limits: ModelLimits) -> None:
        super().check_limits(limits)
        limits.check_sequences("best_of", self.sequences)
        limits.check_stops("stop", self.stop)
        limits.check_logprobs(self.alternatives_field, self.alternatives or 0)

    def _rules(self) -> list[tuple[object, str, str]]:
        return [
            (self.stream_options and not self.stream, "stream_options", "needs stream to be true"),
            (UNLIMITED != self.max_tokens < self.min_tokens, "min_tokens", "must be at most max_tokens"),
            (self.sequences < self.n, "best_of", "must be at least n"),
            (self.sequences > self.n and self.stream, "best_of", "must equal n in a stream"),
        ]

    def to_generation_request(
        self, prompt_field: str, prompt_ids: list[int], grammar: Grammar | None, model: ModelInfo
    ) -> GenerationRequest:
        model.check_grammar(grammar)
        # An echo alone still takes a step, whose token is not shown.
        least = 1 if self.max_tokens in (0, UNLIMITED) else self.max_tokens
        kept = max(1, model.max_model_len - least) if self.truncate_prompt_tokens < 0 else self.truncate_prompt_tokens
        prompt_ids = prompt_ids[-kept:]
        room = model.room_after(prompt_field, prompt_ids)
        model.check_room("max_tokens", prompt_ids, least)
        if self.alternatives is not None:
            model.check_listed("max_tokens", self.sequences, least, self.alternatives)
            room = min(room, model.most_listed(self.sequences, self.alternatives))
        usual = None if "max_tokens" in self.model_fields_set else model.default_max_tokens
        return GenerationRequest(
            prompt_ids=prompt_ids,
            max_new_tokens=min(room, max(usual or room, self.min_tokens)) if self.max_tokens == UNLIMITED else least,
            min_new_tokens=min(self.min_tokens, room),
            sequences=self.sequences,
            sampling=self.to_sampling(self.temperature, secrets.randbits(63) if self.seed is None else self.seed),
            stop_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            stop_strings=self.stop,
            keep_stop_string=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            grammar=grammar,
            top_logprobs=self.alternatives or 0,
            score_prompt=self.echo and self.alternatives is not None,
        )


class Completion(Generation):
    alternatives_field = "logprobs"

    prompt: list[Any]  # of strings, or of id lists
    max_tokens: Annotated[NonNegativeInt, minus_one_is_unlimited] = 16
    logprobs: generation.TopLogprobs | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        if len(prompts := as_batch(prompt)) > MAX_PROMPTS:
            raise ValueError(f"has {len(prompts)} prompts; the limit is {MAX_PROMPTS}")
        return prompts

    def check_limits(self, limits: ModelLimits) -> None:
        self.check_named_tokens(len(self.prompt))
        super().check_limits(limits)

    def _rules(self) -> list[tuple[object, str, str]]:
        return [
            (self.max_tokens == 0 and not self.echo, "max_tokens", "must be at least 1 without echo"),
            *super()._rules(),
        ]


class Chat(Generation):
    """The messages are read apart, as a `Conversation`."""

    alternatives_field = "top_logprobs"

    max_tokens: Annotated[PositiveInt, minus_one_is_unlimited] = Field(
        UNLIMITED, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: generation.TopLogprobs = 0
    add_special_tokens: bool = False  # the template writes its own

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def _rules(self) -> list[tuple[object, str, str]]:
        return [
            (self.top_logprobs and not self.logprobs, "top_logprobs", "needs logprobs to be true"),
            (self.echo, "echo", "is not supported in a chat"),
            *super()._rules(),
        ]
