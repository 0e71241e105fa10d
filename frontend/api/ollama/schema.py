"""Requests in Ollama's shape, and the conversations and options that they stand for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from frontend.api.answering import AnswerOptions, Json
from protocol.chat.conversation import MAX_MESSAGES, Conversation, EarlierCall
from protocol.chat.thinking import Effort
from protocol.chat.tools import MAX_TOOLS, Tool
from protocol.config.media import ImageSource
from protocol.json.schema import Schema
from protocol.wire import generation
from protocol.wire.grammar import Grammar, dump_schema
from protocol.wire.model_info import ModelInfo

Images = Annotated[list[str], Field(fail_fast=True)]


class Tuning(Schema):
    """What is not here, such as `num_ctx`, is fixed when the model loads."""

    num_predict: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: generation.TopK | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: generation.MinP | None = None
    typical_p: generation.Share | None = None
    repetition_penalty: generation.RepetitionPenalty | None = Field(None, alias="repeat_penalty")
    presence_penalty: generation.CountPenalty | None = None
    frequency_penalty: generation.CountPenalty | None = None
    seed: generation.Seed | None = None
    stop: generation.OptionalStops | None = None


class OllamaOptions(AnswerOptions):
    names: ClassVar = {"max_tokens": "options.num_predict", "stop": "options.stop"}

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.9
    format: Any = None

    def to_grammar(self) -> Grammar | None:
        if not self.format:
            return None
        schema = {"type": "object"} if self.format == "json" else self.format
        return Grammar(field="format", json_schema=dump_schema("format", schema)).checked()


class _Generating(Schema):
    model: str | None = None
    stream: bool = True
    format: Literal["", "json"] | Json | None = None
    think: bool | Effort = True
    options: Tuning = Tuning()
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: generation.TopLogprobs = 0

    @property
    def asks_to_unload(self) -> bool:
        return self.keep_alive in (0, "0", "0s", "0m", "0h")

    def to_options(self, model: ModelInfo, is_raw: bool = False) -> OllamaOptions:
        tuning, length = self.options, self.options.num_predict
        own = {"max_tokens": (length and max(length, -1)) or None, "seed": None if tuning.seed == -1 else tuning.seed}
        shared = {name: getattr(self, name) for name in ("format", "stream", "logprobs", "top_logprobs")}
        return OllamaOptions.read(dict(tuning) | own | shared | {"add_special_tokens": is_raw}, model)

    def _conversation(self, field: str, messages: list[Json], tools: list[Tool]) -> Conversation:
        thinking = {"enable_thinking" if isinstance(self.think, bool) else "reasoning_effort": self.think}
        functions = [{"function": dict(tool.function)} for tool in tools]
        last = messages[-1]
        is_continued = last["role"] == "assistant" and not last.get("tool_calls") and any(last["content"])
        fields = {"messages": messages, "tools": functions, "continue_final_message": is_continued}
        return Conversation.read(fields | thinking, field)


class OllamaMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Images = Field([])
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChat(_Generating):
    messages: list[OllamaMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    def to_conversation(self) -> Conversation:
        messages = [
            {
                "role": each.role,
                "content": _content(f"messages.{index}.images", each.images, each.content),
                "thinking": each.thinking,
                "tool_calls": [call.model_dump() for call in each.tool_calls],
                "name": each.tool_name,
                "tool_call_id": each.tool_call_id,
            }
            for index, each in enumerate(self.messages)
        ]
        return self._conversation("messages", messages, self.tools)


class OllamaPrompt(_Generating):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: Images = Field([])
    raw: bool = False
    template: Literal[""] = Field("", description="Not supported")
    context: list[int] = Field([], max_length=0, description="Not supported")

    def to_conversation(self) -> Conversation:
        system = [{"role": "system", "content": self.system}] if self.system else []
        user = {"role": "user", "content": _content("images", self.images, self.prompt)}
        return self._conversation("prompt", [*system, user], [])


def _content(field: str, images: list[str], text: str) -> list[str | ImageSource]:
    return [*(ImageSource(f"{field}.{index}", f"data:;base64,{data}") for index, data in enumerate(images)), text]
