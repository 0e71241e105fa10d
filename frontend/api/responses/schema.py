"""A request in the shape of the Responses API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from frontend.api.answering import AnswerOptions, Json
from protocol.chat.conversation import MAX_MESSAGES
from protocol.chat.thinking import Effort
from protocol.chat.tools import MAX_TOOLS
from protocol.errors import InvalidRequest
from protocol.json.schema import Schema
from protocol.wire.generation import UNLIMITED
from protocol.wire.grammar import ANY_OBJECT, Grammar, dump_schema

Label = Annotated[str, Field(max_length=512)]


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Label = "answer"
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False


class TextOptions(Schema):
    format: TextFormat = TextFormat()
    verbosity: Label = "medium"


class ReasoningOptions(Schema):
    effort: Effort | None = None
    summary: Label | None = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseRequest(AnswerOptions):
    names: ClassVar = {"max_tokens": "max_output_tokens"}

    model: str | None = None
    input: Annotated[
        list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_items, str | list[Json])
    ] = Field([])
    instructions: str | None = None
    previous_response_id: Label | None = None
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Any = None  # these two are checked with the conversation
    chat_template_kwargs: Any = None
    max_tokens: PositiveInt = Field(UNLIMITED, alias="max_output_tokens")
    truncation: Literal["disabled", "auto"] = "disabled"
    store: bool = True
    background: bool = False
    include: list[Label] = Field([], max_length=64, fail_fast=True)
    conversation: None = Field(None, description="Not supported")
    prompt: None = Field(None, description="Not supported")

    # Only echoed.
    metadata: dict[Label, Label] = Field({}, max_length=16)
    max_tool_calls: int | None = None
    service_tier: Label = "default"
    safety_identifier: Label | None = None
    prompt_cache_key: Label | None = None

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def to_grammar(self) -> Grammar | None:
        match self.text.format:
            case TextFormat(type="text"):
                return super().to_grammar()
            case TextFormat(type="json_object"):
                return Grammar(field="text.format", json_schema=ANY_OBJECT)
            case TextFormat(schema_=dict(schema)):
                return Grammar(field="text.format", json_schema=dump_schema("text.format", schema)).checked()
        raise InvalidRequest("text.format.schema", "is required with the type json_schema")

    def echo(self) -> Json:
        """What every reply repeats of its request, but for the tools."""
        same = "instructions", "previous_response_id", "tool_choice", "parallel_tool_calls", "truncation", "reasoning"
        same_too = (
            "temperature",
            "top_p",
            "presence_penalty",
            "frequency_penalty",
            "top_logprobs",
            "store",
            "background",
        )
        unused = "metadata", "max_tool_calls", "service_tier", "safety_identifier", "prompt_cache_key"
        form = self.text.format
        shown = form.model_dump(by_alias=True) if form.type == "json_schema" else {"type": form.type}
        return self.model_dump(include={*same, *same_too, *unused}) | {
            "text": {"format": shown, "verbosity": self.text.verbosity},
            "max_output_tokens": None if self.max_tokens == UNLIMITED else self.max_tokens,
        }
