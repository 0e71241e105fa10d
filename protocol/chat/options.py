"""How a request wants its answers generated, and the typed request that this stands for."""

import secrets
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt

from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.generation import MAX_NAMED_TOKENS, UNLIMITED, GenerationRequest, ModelLimits, Sampling
from protocol.wire.grammar import Constraints, Grammar
from protocol.wire.model_info import ModelInfo


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationOptions(Constraints):
    """Under OpenAI's and vLLM's names. A dialect's subclass gives its own spellings and defaults."""

    clamps: ClassVar[bool] = False  # a `max_tokens` that does not fit the context is lowered, not refused
    names: ClassVar[dict[str, str]] = {}  # for errors: what the dialect calls these fields

    n: generation.SequenceCount = 1
    best_of: generation.SequenceCount | None = None
    max_tokens: int = UNLIMITED
    min_tokens: NonNegativeInt = 0
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    add_special_tokens: bool = True
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    seed: generation.Seed | None = None
    top_k: generation.TopK = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0  # 0 is greedy
    min_p: generation.MinP = 0.0
    typical_p: generation.Share = 1.0
    repetition_penalty: generation.RepetitionPenalty = 1.0
    presence_penalty: generation.CountPenalty = 0.0
    frequency_penalty: generation.CountPenalty = 0.0
    logit_bias: generation.Biases = Field(default_factory=dict)
    stop: generation.OptionalStops = Field(default_factory=list)
    stop_token_ids: generation.TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None

    @classmethod
    def read(cls, fields: dict[str, Any], model: ModelInfo) -> Self:
        """What a request leaves out comes from the model's `generation_config.json`."""
        options = cls.parse(model.sampling_defaults | {key: each for key, each in fields.items() if each is not None})
        options.check_limits(model)
        return options

    @property
    def sequences(self) -> int:
        return max(self.n, self.best_of or 1)

    @property
    def alternatives(self) -> int | None:
        """How many to list for each token; None if the reply lists no tokens at all."""
        return None

    @property
    def scores_prompt(self) -> bool:
        return False

    def check_limits(self, limits: ModelLimits, prompts: int = 1) -> None:
        limits.check_sequences("n", self.n)
        limits.check_sequences("best_of", self.sequences)
        if (count := len(self.logit_bias) + len(self.stop_token_ids)) * prompts > MAX_NAMED_TOKENS:
            field = "logit_bias" if len(self.logit_bias) > len(self.stop_token_ids) else "stop_token_ids"
            for_each = f" for each of {prompts} prompts" if prompts > 1 else ""
            raise InvalidRequest(field, f"{count} tokens are named{for_each}; the limit is {MAX_NAMED_TOKENS} in all")
        limits.check_ids("logit_bias", self.logit_bias)
        limits.check_ids("stop_token_ids", self.stop_token_ids)
        limits.check_stops(self.names.get("stop", "stop"), self.stop)
        limits.check_logprobs(self.names.get("top_logprobs", "top_logprobs"), self.alternatives or 0)

    def to_request(
        self, field: str, ids: list[int], grammar: Grammar | None, model: ModelInfo, clamps: bool = False
    ) -> GenerationRequest:
        """`ids` are the tokens of the prompt, which came as `field`."""
        model.check_grammar(grammar)
        # An echo alone still takes a step, whose token is not shown.
        least = 1 if self.max_tokens in (0, UNLIMITED) else self.max_tokens
        kept = max(1, model.max_model_len - least) if self.truncate_prompt_tokens < 0 else self.truncate_prompt_tokens
        room, length_field = model.room_after(field, ids := ids[-kept:]), self.names.get("max_tokens", "max_tokens")
        model.check_room(length_field, ids, least := min(least, room) if clamps or self.clamps else least)
        if self.alternatives is not None:
            model.check_listed(length_field, self.sequences, least, self.alternatives)
            room = min(room, model.most_listed(self.sequences, self.alternatives))
        sampling = {name: value for name, value in self if name in Sampling.model_fields}
        sampling |= {"seed": secrets.randbits(63)} if self.seed is None else {}
        return GenerationRequest(
            prompt_ids=ids,
            max_new_tokens=room if self.max_tokens == UNLIMITED else least,
            min_new_tokens=min(self.min_tokens, room),
            sequences=self.sequences,
            sampling=Sampling(**sampling | ({} if self.top_p else {"top_p": 1.0, "temperature": 0.0})),
            stop_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            stop_strings=self.stop,
            keep_stop_string=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            grammar=grammar,
            top_logprobs=self.alternatives or 0,
            score_prompt=self.scores_prompt,
        )
