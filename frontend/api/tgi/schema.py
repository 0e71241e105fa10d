"""Requests in TGI's shape, and the typed request that each stands for."""

import secrets
from typing import Annotated

from pydantic import Field, PositiveInt

from protocol.config.media import ImageSource
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.generation import MAX_CHARACTERS_PER_TOKEN, GenerationRequest, Sampling
from protocol.wire.grammar import Constraints
from protocol.wire.model_info import ModelInfo

# So many new tokens must fit the context. A request for more ends, with `length`, where the context does.
_TOKENS_THAT_MUST_FIT = 1024


class TgiParameters(Constraints):
    do_sample: bool = False
    max_new_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(gt=0, le=1e6)] | None = None
    top_k: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    top_p: generation.Share | None = None
    typical_p: generation.Share | None = None
    repetition_penalty: generation.RepetitionPenalty = 1.0
    frequency_penalty: generation.CountPenalty = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: generation.StopStrings = Field(default_factory=list)
    return_full_text: bool | None = None
    truncate: PositiveInt | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: generation.TopLogprobs = 0
    best_of: generation.SequenceCount = 1
    adapter_id: str | None = None
    watermark: bool = False

    @property
    def samples(self) -> bool:
        return (
            self.do_sample
            or bool(self.top_k)
            or any(value not in (None, 1) for value in (self.temperature, self.top_p, self.typical_p))
        )


class Generate(Schema):
    inputs: str
    parameters: TgiParameters = TgiParameters(do_sample=True)
    stream: bool = Field(False, description="Read on / only")

    def check(self, model: ModelInfo, known_names: list[str]) -> None:
        asked, several = self.parameters, self.parameters.best_of > 1
        has_sampling = asked.do_sample or asked.model_fields_set & {"temperature", "top_k", "top_p", "typical_p"}
        for is_wrong, field, problem in (
            (asked.watermark, "watermark", "is not supported"),
            (
                asked.adapter_id not in (None, *known_names),
                "adapter_id",
                f"there is no adapter {shorten(repr(asked.adapter_id))}",
            ),
            (several and not has_sampling, "best_of", "needs sampling if it is above 1"),
            (several and asked.seed is not None, "seed", "must not be set if best_of is above 1"),
            (several and self.stream, "best_of", "must be 1 in a stream"),
            (asked.decoder_input_details and self.stream, "decoder_input_details", "is not supported in a stream"),
            ((asked.truncate or 0) > model.max_input_tokens, "truncate", f"must be at most {model.max_input_tokens}"),
        ):
            if is_wrong:
                raise InvalidRequest(field, problem)
        model.check_sequences("best_of", asked.best_of)
        model.check_logprobs("top_n_tokens", asked.top_n_tokens)
        model.check_stops("stop", asked.stop)

    def read_inputs(self, model: ModelInfo) -> tuple[str, list[ImageSource]]:
        """The text to encode, and its images. What `truncate` is sure to drop is not tokenised."""
        text, images = model.split_images("inputs", self.inputs)
        if self.parameters.truncate:
            text = text[-model.max_model_len * MAX_CHARACTERS_PER_TOKEN :]
        model.check_text("inputs", text)
        return text, images

    def to_generation_request(
        self, prompt_ids: list[int], images: list[ImageSource], model: ModelInfo
    ) -> GenerationRequest:
        asked = self.parameters
        prompt_ids, grammar = prompt_ids[-(asked.truncate or 0) :], asked.to_grammar()
        room = model.room_after("inputs", prompt_ids)
        model.check_room("max_new_tokens", prompt_ids, min(asked.max_new_tokens or 1, _TOKENS_THAT_MUST_FIT))
        model.check_grammar(grammar)
        if asked.details or asked.decoder_input_details:
            prefill = len(prompt_ids) * asked.decoder_input_details
            model.check_listed("decoder_input_details", asked.best_of, prefill)
            model.check_listed(
                "max_new_tokens", asked.best_of, min(asked.max_new_tokens or 1, room), asked.top_n_tokens
            )
            room = min(room, model.most_listed(asked.best_of, asked.top_n_tokens))
            if asked.return_full_text:  # with what `truncate` has dropped
                model.check_listed("return_full_text", asked.best_of, len(self.inputs) // MAX_CHARACTERS_PER_TOKEN)
        sampling = Sampling(
            repetition_penalty=asked.repetition_penalty,
            share_penalty=asked.frequency_penalty,
            temperature=(asked.temperature or 1.0) if asked.samples else 0.0,
            top_k=asked.top_k or 0,
            top_p=asked.top_p or 1.0,
            typical_p=asked.typical_p or 1.0,
            seed=secrets.randbits(52) if asked.seed is None else asked.seed,  # JavaScript can hold it, and send it back
            seeds_each_sequence=True,
        )
        return GenerationRequest(
            prompt_ids=prompt_ids,
            max_new_tokens=min(asked.max_new_tokens or room, room),
            sequences=asked.best_of,
            sampling=sampling,
            stop_strings=asked.stop,
            keep_stop_string=True,
            stops_only_at_token_ends=True,
            grammar=grammar,
            top_logprobs=asked.top_n_tokens,
            filtered_logprobs=True,
            score_prompt=asked.decoder_input_details,
            images=images,
        )
