"""LMI's generation parameters, and the typed request that they stand for."""

import functools
import logging
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from djl_python.request import Request
from protocol import generation
from protocol.errors import InvalidRequest, shorten
from protocol.generation import GenerationRequest, ModelLimits, Sampling
from protocol.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Parameters(generation.CommonFields):
    max_new_tokens: PositiveInt = 30
    min_new_tokens: NonNegativeInt = 0
    truncate: PositiveInt | None = None
    do_sample: bool | None = None
    temperature: generation.Temperature | None = None
    seed: generation.Seed = 0
    stop_sequences: generation.StopStrings = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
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

    def sampling(self) -> Sampling:
        """`do_sample: false` forces greedy. Otherwise `do_sample: true` or a temperature turns sampling on."""
        temperature = float(bool(self.do_sample)) if self.temperature is None else self.temperature
        return self.to_sampling(0.0 if self.do_sample is False else temperature, self.seed)


_KNOWN = {*Parameters.model_fields, "stop", "ignore_eos"}


def to_generation_request(request: Request, tokenizer: Tokenizer, limits: ModelLimits) -> GenerationRequest:
    """Check the input, and write its parameters back in their checked form, for formatters to read."""
    text_input = request.request_input
    parameters = Parameters.parse(text_input.parameters | request.parameters)
    text_input.parameters |= parameters.model_dump(include=set(text_input.parameters), exclude_unset=True)
    if unknown := sorted(map(str, text_input.parameters.keys() - _KNOWN)):
        _warn_once(shorten(repr(unknown)))
    if parameters.num_beams > 1:
        raise InvalidRequest("num_beams", "beam search is not supported; sample with best_of instead")
    if max(parameters.n, parameters.best_of) > 1 and request.is_streamed:
        raise InvalidRequest("n" if parameters.n > 1 else "best_of", "must be 1 in a streamed reply")
    parameters.check_ids(limits)

    if request.adapter:
        raise InvalidRequest("adapters", f"there is no adapter {shorten(repr(request.adapter))}")
    prompt_field = "messages" if text_input.is_chat else "inputs"
    if not isinstance(request.input_text, str):
        raise InvalidRequest(prompt_field, "Input should be a valid string")
    limits.check_text(prompt_field, request.input_text)
    prompt_ids = tokenizer.encode(request.input_text, parameters.add_special_tokens)[-(parameters.truncate or 0) :]
    return GenerationRequest(
        prompt_ids=prompt_ids,
        max_new_tokens=min(parameters.max_new_tokens, limits.room_after(prompt_field, prompt_ids)),
        min_new_tokens=min(parameters.min_new_tokens, limits.max_model_len),
        sequences=max(parameters.n, parameters.best_of),
        sampling=parameters.sampling(),
        stop_ids=parameters.stop_token_ids,
        ignore_eos=parameters.ignore_eos_token,
        stop_strings=parameters.stop_sequences,
        keep_stop_string=parameters.include_stop_str_in_output,
        skip_special_tokens=parameters.skip_special_tokens,
        top_logprobs=parameters.top_n_tokens,
        score_prompt=parameters.decoder_input_details,
    )


@functools.lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("The engine ignores the parameters %s", names)
