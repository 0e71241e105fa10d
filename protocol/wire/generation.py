"""The typed request and its token events: what every dialect speaks, and all that the engine is told."""

from typing import Annotated, Literal, NamedTuple

import msgpack
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetPydanticSchema, TypeAdapter

from protocol.config.media import ImageSource
from protocol.config.settings import RequestLimits
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import as_list
from protocol.wire.grammar import Grammar

# Longer prompts are refused unread, since tokenising megabytes takes seconds.
MAX_CHARACTERS_PER_TOKEN = 32
# In `logit_bias` and `stop_token_ids` together. Each prompt of a request gets a copy of them, and counts them again.
MAX_NAMED_TOKENS = 2**19
UNLIMITED = 2**31  # new tokens; the context ends the answer first
OVERFLOW, TOO_LONG = "context_length_exceeded", "prompt is too long"

Temperature = Annotated[float, Field(ge=0, le=1e6)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
Share = Annotated[float, Field(gt=0, le=1)]
MinP = Annotated[float, Field(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=1e-6, le=1e6)]
CountPenalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
# `RequestLimits` bounds these three from above.
SequenceCount = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, lt=2**31)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1)]], Field(fail_fast=True), BeforeValidator(as_list, str | list[str])
]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
# Older pydantic takes `fail_fast` for a dict only in the core schema.
Biases = Annotated[dict[int, Bias], GetPydanticSchema(lambda source, make: make(source) | {"fail_fast": True})]


def _without_empty(stops: object) -> object:
    stops = as_list(stops)
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


# What chat front ends send for a setting that is switched off, where TGI's rules do not forbid it.
OptionalStops = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_without_empty, str | list[str])]
minus_one_is_unlimited = BeforeValidator(lambda count: UNLIMITED if count == -1 else count)

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class Sampling(BaseModel):
    """How a token is picked. The settings apply in the order listed."""

    model_config = ConfigDict(frozen=True)

    logit_bias: dict[int, Bias] = {}
    repetition_penalty: RepetitionPenalty = 1.0  # on prompt and output
    frequency_penalty: CountPenalty = 0.0  # on output
    presence_penalty: CountPenalty = 0.0  # on output
    share_penalty: CountPenalty = 0.0  # times a token's share of prompt and output
    temperature: Temperature = 0.0  # 0 is greedy
    min_p: MinP = 0.0
    top_k: TopK = 0  # 0 and -1 are off
    top_p: Share = 1.0
    typical_p: Share = 1.0
    seed: Seed = 0
    seeds_each_sequence: bool = False  # sequence i draws as a lone one with the seed `seed + i` would

    @property
    def has_penalties(self) -> bool:
        """Sampling then depends on the earlier tokens."""
        return bool(
            self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty or self.share_penalty
        )


class GenerationRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt_ids: TokenIds
    max_new_tokens: int = Field(ge=1)
    min_new_tokens: int = Field(0, ge=0)
    sequences: SequenceCount = 1
    sampling: Sampling = Sampling()
    stop_ids: TokenIds = []
    ignore_eos: bool = False
    stop_strings: StopStrings = []
    keep_stop_string: bool = False
    stops_only_at_token_ends: bool = False
    skip_special_tokens: bool = True
    kept_ids: TokenIds = []  # special tokens that are not skipped
    grammar: Grammar | None = None
    top_logprobs: TopLogprobs = 0
    filtered_logprobs: bool = False  # of the distribution that was sampled from, not of the raw logits
    score_prompt: bool = False
    adapter: str | None = None
    images: list[ImageSource] = []  # one for each of the model's placeholder tokens in the prompt
    group: int = 0  # if not 0, the requests that have it came as one, and share one request's part of the batch
    keeps_logits: bool = Field(False, exclude=True)  # for a caller in the engine's own process
    tenant: str = Field("", exclude=True)  # it travels as a property, like that of a raw body

    @property
    def input_tokens(self) -> int:
        return len(self.prompt_ids)

    def encode(self) -> bytes:
        packed: bytes = msgpack.packb(self.model_dump())
        return packed

    @classmethod
    def decode(cls, packed: bytes) -> "GenerationRequest":
        return cls.model_validate(msgpack.unpackb(packed, strict_map_key=False))


class Alternative(NamedTuple):
    id: int
    piece: str
    logprob: float


class TokenEvent(NamedTuple):
    sequence: int
    id: int
    text: str  # what the answer grows by: held back while it may begin a stop string, empty for a skipped token
    piece: str  # the token's own text
    logprob: float | None  # None for the first token of a scored prompt
    top: tuple[Alternative, ...] = ()
    finish_reason: FinishReason | None = None
    special: bool = False
    in_prompt: bool = False


validate_events = TypeAdapter(list[TokenEvent]).validate_python


def encode_events(events: list[TokenEvent]) -> bytes:
    packed: bytes = msgpack.packb(events)
    return packed


def decode_events(packed: bytes) -> list[TokenEvent]:
    return validate_events(msgpack.unpackb(packed))


class ModelLimits(RequestLimits):
    """Checks that depend on the model. Each takes the name that the caller's dialect has for the field."""

    max_model_len: int
    vocab_size: int

    @property
    def max_input_tokens(self) -> int:
        return min(self.max_model_len - 1, self.max_prompt_tokens or self.max_model_len)

    def check_sequences(self, field: str, count: int) -> None:
        _check_most(field, count, self.max_n, "answers", "max_n")

    def check_logprobs(self, field: str, count: int) -> None:
        if self.max_logprobs >= 0:
            _check_most(field, count, self.max_logprobs, "alternatives", "max_logprobs")

    def check_listed(self, field: str, sequences: int, tokens: int, alternatives: int = 0) -> None:
        """`tokens` are those that each of several answers repeats of the prompts, or describes one by one."""
        if sequences > 1:
            listed = sequences * tokens * (1 + alternatives)
            unit = f"tokens, listed with their alternatives in {sequences} answers,"
            _check_most(field, listed, self.max_listed_tokens, unit, "max_listed_tokens")

    def most_listed(self, sequences: int, alternatives: int) -> int:
        """The most tokens in each answer that `check_listed` allows."""
        return max(1, self.max_listed_tokens // (sequences * (1 + alternatives))) if sequences > 1 else UNLIMITED

    def check_stops(self, field: str, stops: list[str]) -> None:
        _check_most(field, len(stops), self.max_stop_sequences, "strings", "max_stop_sequences")
        _check_most(field, max(map(len, stops), default=0), self.max_stop_length, "characters", "max_stop_length")

    def check_text(self, field: str, text: str) -> None:
        if not text:
            raise InvalidRequest(field, "must not be empty")
        self.check_length(field, len(text))

    def check_length(self, field: str, characters: int) -> None:
        if characters > (limit := self.max_model_len * MAX_CHARACTERS_PER_TOKEN):
            raise self.too_long(field, f"has {characters} characters; the limit is {limit}", "too many characters")

    def check_ids(self, field: str, ids: list[int] | dict[int, float]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(field, f"token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}")

    def room_after(self, field: str, prompt_ids: list[int]) -> int:
        """Check a prompt, and return how many tokens fit after it."""
        if not prompt_ids:
            raise InvalidRequest(field, "must hold at least one token")
        if len(prompt_ids) >= self.max_model_len:
            problem = f"has {len(prompt_ids)} tokens, which leaves no room for an answer"
            raise self.too_long(field, problem, f"{len(prompt_ids)} tokens > {self.max_input_tokens} maximum")
        if self.max_prompt_tokens and len(prompt_ids) > self.max_prompt_tokens:
            problem = f"has {len(prompt_ids)} tokens; the limit is {self.max_prompt_tokens} (option.max_prompt_tokens)"
            raise self.too_long(field, problem, f"{len(prompt_ids)} tokens > {self.max_input_tokens} maximum")
        self.check_ids(field, prompt_ids)
        return self.max_model_len - self.count_before_answer(prompt_ids)

    def count_before_answer(self, prompt_ids: list[int]) -> int:
        return len(prompt_ids)

    def check_room(self, field: str, prompt_ids: list[int], new_tokens: int) -> None:
        if self.count_before_answer(prompt_ids) + new_tokens > self.max_model_len:
            raise self.too_long(field, f"{len(prompt_ids)} prompt tokens and {new_tokens} new ones do not fit")

    def check(self, request: GenerationRequest) -> None:
        self.room_after("prompt_ids", request.prompt_ids)
        self.check_room("max_new_tokens", request.prompt_ids, request.max_new_tokens)
        self.check_ids("stop_ids", request.stop_ids)
        self.check_ids("logit_bias", request.sampling.logit_bias)

    def too_long(self, field: str, problem: str, sizes: str = "") -> InvalidRequest:
        """Gateways know an overflow by the words of the second sentence, and agents by those of the third."""
        context = f"This model's maximum context length is {self.max_model_len} tokens"
        text = f"{problem}. {context}" + (f". The {TOO_LONG}: {sizes}" if sizes else "")
        return InvalidRequest(field, text, code=OVERFLOW)


def _check_most(field: str, count: int, limit: int, unit: str, option: str) -> None:
    if count > limit:
        raise InvalidRequest(
            field, f"{shorten(str(count))} {unit} are more than the limit of {limit} (option.{option})"
        )
