"""A call's keywords, with MII's names and defaults."""

from typing import Any

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from djl_python.client.errors import bad_argument
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire import generation

# By the names of /v1/completions, where they differ.
KEYWORDS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


class Parameters(Schema):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    model: str | None = None
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None  # with the prompt
    min_new_tokens: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    return_full_text: bool = False
    do_sample: bool = True
    temperature: float = Field(1.0, gt=0, le=2)
    # The rest go as they are. Sending every default keeps the model's generation_config.json out of it.
    top_p: generation.Share = 0.9
    top_k: generation.TopK = 0
    min_p: generation.MinP = 0.0
    typical_p: generation.Share = 1.0
    repetition_penalty: generation.RepetitionPenalty = 1.0
    presence_penalty: generation.CountPenalty = 0.0
    frequency_penalty: generation.CountPenalty = 0.0
    ignore_eos: bool = False
    stop: generation.StopStrings = Field(default_factory=list)
    seed: generation.Seed | None = None

    @classmethod
    def read(cls, keywords: dict[str, Any]) -> "Parameters":
        try:
            return cls.parse(keywords)
        except InvalidRequest as invalid:
            raise bad_argument(invalid.field, invalid.problem) from None

    @property
    def needs_prompt_length(self) -> bool:
        return bool(not self.max_new_tokens or self.max_length or self.min_length)

    def to_fields(self, prompt_length: int = 0, context: int = 0) -> dict[str, Any]:
        """The arguments matter only if `needs_prompt_length`."""
        most = self.max_new_tokens or max(1, context - prompt_length)  # the server refuses a prompt that fills it
        if self.max_length and self.max_length <= prompt_length:
            raise bad_argument("max_length", f"leaves no room after a prompt of {prompt_length} tokens")
        if self.max_length:
            most = min(most, self.max_length - prompt_length)
        own = {"max_new_tokens", "max_length", "min_new_tokens", "min_length", "return_full_text", "do_sample"}
        return self.model_dump(exclude=own) | {
            "max_tokens": most,
            "min_tokens": min(most, max(self.min_new_tokens, self.min_length - prompt_length)),
            "temperature": self.temperature if self.do_sample else 0,
            "echo": self.return_full_text,
        }
