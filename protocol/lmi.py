"""What both processes read of a request in LMI's schema: its adapter and its generation parameters."""

from collections.abc import Container
from typing import Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from protocol.chat.options import GenerationOptions
from protocol.errors import InvalidRequest
from protocol.wire import generation

ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier"


def choose_adapter(
    header: str | None, in_query: bytes | None, fields: dict[str, Any], registered: Container[str]
) -> tuple[str, Any]:
    """The strongest place that names one, and what it holds. `adapter_id` and `model` may name the model itself."""
    if header or in_query:
        return (ADAPTER_HEADER, header) if header else ("adapter", (in_query or b"").decode(errors="replace"))
    parameters = fields.get("parameters")
    others = parameters.get("adapter_id") if isinstance(parameters, dict) else None, fields.get("model")
    known = (name for name in others if isinstance(name, str) and name in registered)
    return "adapters", fields.get("adapters") or next(known, None)


def adapter_name(given: object) -> str | None:
    """LMI takes a name, or a list with one for each prompt."""
    match given:
        case None | [] | [None]:
            return None
        case str(name) | [str(name)]:
            return name or None
    raise InvalidRequest("adapters", "must be the name of one adapter")


def _either(usual: str, other: str) -> Any:
    return {"validation_alias": AliasChoices(usual, other), "serialization_alias": usual}


class LmiParameters(GenerationOptions):
    clamps = True
    names: ClassVar = {"max_tokens": "max_new_tokens", "top_logprobs": "top_n_tokens", "stop": "stop_sequences"}

    max_tokens: Annotated[PositiveInt, generation.minus_one_is_unlimited] = Field(30, alias="max_new_tokens")
    min_tokens: NonNegativeInt = Field(0, alias="min_new_tokens")
    truncate: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: generation.Temperature = 0.0
    seed: generation.Seed = 0
    stop: generation.OptionalStops = Field([], **_either("stop_sequences", "stop"))
    ignore_eos: bool = Field(False, **_either("ignore_eos_token", "ignore_eos"))
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_logprobs: generation.TopLogprobs = Field(0, alias="top_n_tokens")
    num_beams: PositiveInt = 1
    output_formatter: Any = None  # `Request` has checked it
    logprobs: bool = False  # read by the chat formats

    @property
    def alternatives(self) -> int:
        """Formatters may read any token and its alternatives, so all are kept, whatever the reply shows."""
        return self.top_logprobs

    @property
    def scores_prompt(self) -> bool:
        return self.decoder_input_details

    def resolved(self) -> Self:
        """`do_sample: false` forces greedy. Otherwise `do_sample: true` or a temperature turns sampling on."""
        temperature = self.temperature if "temperature" in self.model_fields_set else float(bool(self.do_sample))
        changes = {"temperature": 0.0 if self.do_sample is False else temperature}
        return self.model_copy(update=changes | ({"truncate_prompt_tokens": self.truncate} if self.truncate else {}))
