"""LMI's generation parameters. The worker reads them, and the frontend lists them in its OpenAPI document."""

from collections.abc import Container
from typing import Annotated, Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from protocol import generation
from protocol.errors import InvalidRequest
from protocol.generation import ModelLimits, Sampling

PARSE_FAILURE = "Input Parsing failed. "  # how the error for any bad body begins
ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


def adapter_in_body(fields: dict[str, Any], registered: Container[str]) -> Any:
    """`adapters` as it came. `adapter_id` and `model` may name the model itself, so they must be registered."""
    parameters = fields.get("parameters")
    others = parameters.get("adapter_id") if isinstance(parameters, dict) else None, fields.get("model")
    return fields.get("adapters") or next(
        (name for name in others if isinstance(name, str) and name in registered), None
    )


def adapter_name(given: object) -> str | None:
    """LMI takes a name, or a list with one for each prompt."""
    match given:
        case None | [] | [None]:
            return None
        case str(name) | [str(name)]:
            return name or None
    raise InvalidRequest("adapters", "must be the name of one adapter")


class Parameters(generation.CommonFields):
    max_new_tokens: Annotated[PositiveInt, generation.minus_one_is_unlimited] = 30
    min_new_tokens: NonNegativeInt = 0
    truncate: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: generation.Temperature | None = None
    seed: generation.Seed = 0
    stop_sequences: generation.OptionalStops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    ignore_eos_token: bool = Field(False, validation_alias=AliasChoices("ignore_eos_token", "ignore_eos"))
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: generation.TopLogprobs = 0
    best_of: generation.SequenceCount = 1
    num_beams: PositiveInt = 1
    output_formatter: Any = None  # `Request` has checked it
    add_special_tokens: bool = True
    logprobs: bool = False  # read by the chat formats

    def check_limits(self, limits: ModelLimits, is_chat: bool = False) -> None:
        super().check_limits(limits)
        limits.check_sequences("best_of", self.best_of)
        limits.check_logprobs("top_logprobs" if is_chat else "top_n_tokens", self.top_n_tokens)
        limits.check_stops("stop" if is_chat else "stop_sequences", self.stop_sequences)

    def sampling(self) -> Sampling:
        """`do_sample: false` forces greedy. Otherwise `do_sample: true` or a temperature turns sampling on."""
        temperature = float(bool(self.do_sample)) if self.temperature is None else self.temperature
        return self.to_sampling(0.0 if self.do_sample is False else temperature, self.seed)
