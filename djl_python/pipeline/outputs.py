"""What a call returns."""

import datetime
from dataclasses import dataclass, field
from typing import Any, Literal

from djl_python.engine.kernels.memory import Floats

FinishedReason = Literal["stop", "max_new_tokens", "length", "capacity", "callback"]


@dataclass(frozen=True, slots=True)
class GeneratedText:
    text: str
    score: Floats | None  # raw logits, [tokens, vocabulary]
    finished: bool
    finished_reason: FinishedReason | None


@dataclass(frozen=True)
class TextGenerationOutput:
    prompts: str | list[str]
    generations: list[Any]  # for each prompt a GeneratedText, or a list of them if several sequences were asked for
    input_tokens: dict[str, list[list[int]]] | None = None
    # In a stream, an output holds one token. These say whose.
    prompt_index: int | None = None
    sequence_index: int | None = None
    created: datetime.datetime = field(default_factory=datetime.datetime.now)
