"""A call's arguments, with DeepSparse's names and defaults."""

import json
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.generation import Sampling


class GenerationKeys(Schema):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_new_tokens: PositiveInt = 100
    max_length: PositiveInt | None = None  # with the prompt; it wins
    min_new_tokens: NonNegativeInt = 0
    do_sample: bool = False
    temperature: generation.Temperature = 1.0
    top_k: generation.TopK = 50
    top_p: generation.Share = 1.0
    repetition_penalty: generation.RepetitionPenalty = 1.0
    num_return_sequences: generation.SequenceCount = 1
    output_scores: bool = False
    seed: generation.Seed | None = None

    def to_sampling(self, presence_penalty: float) -> Sampling:
        """Without a seed, each call of this draws one, so a prompt that is listed twice gets two samples."""
        filters = self.model_dump(include={"temperature", "top_k", "top_p"}) if self.do_sample else {}
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return Sampling(
            **filters, repetition_penalty=self.repetition_penalty, presence_penalty=presence_penalty, seed=seed
        )


class TextGenerationInput(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str | Annotated[list[str], Field(fail_fast=True)] = Field(
        validation_alias=AliasChoices("prompt", "sequences")
    )
    generation_config: Any = None
    generation_kwargs: dict[str, Any] | None = None
    streaming: bool = False
    stop: generation.StopStrings | None = None
    callback: Callable[[int], object] | None = None
    presence_penalty: generation.CountPenalty = 0.0
    return_input_tokens: bool = False
    include_prompt_logits: bool = False
    fixed_sequences_length: bool = False

    @model_validator(mode="before")
    @classmethod
    def _gather_bare_keys(cls, fields: dict[str, Any]) -> dict[str, Any]:
        bare = {key: value for key, value in fields.items() if key in GenerationKeys.model_fields}
        if not bare or not isinstance(given := fields.get("generation_kwargs") or {}, Mapping):
            return fields
        return {key: fields[key] for key in fields.keys() - bare} | {"generation_kwargs": {**given, **bare}}

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def generation_keys(self, defaults: dict[str, Any]) -> GenerationKeys:
        config = defaults if self.generation_config is None else read_generation_config(self.generation_config)
        return GenerationKeys.parse(config | (self.generation_kwargs or {}))


def read_generation_config(source: object) -> dict[str, Any]:
    """From a dict, a JSON file, its folder or an object. A saved config has many keys besides ours."""
    if isinstance(source, str | os.PathLike):
        file = Path(source, "generation_config.json") if Path(source).is_dir() else Path(source)
        try:
            source = dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest("generation_config", f"cannot read {file}: {error}") from None
    keys = GenerationKeys.model_fields
    return {key: source.get(key) if isinstance(source, Mapping) else getattr(source, key, None) for key in keys}
