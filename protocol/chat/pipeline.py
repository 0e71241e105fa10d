"""A chat, from its conversation to its typed request. `template` makes the prompt, and `answer` reads the tokens."""

from typing import Annotated

from pydantic import AliasChoices, Field, PositiveInt

from protocol.chat.conversation import Conversation
from protocol.chat.options import GenerationOptions
from protocol.chat.tool_parser import find_format
from protocol.wire.generation import UNLIMITED, GenerationRequest, TopLogprobs, minus_one_is_unlimited
from protocol.wire.model_info import ModelInfo


class ChatOptions(GenerationOptions):
    max_tokens: Annotated[PositiveInt, minus_one_is_unlimited] = Field(
        UNLIMITED, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_special_tokens: bool = False  # the template writes its own

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class Chat:
    def __init__(self, conversation: Conversation, options: ChatOptions, model: ModelInfo) -> None:
        self.conversation, self.options, self._model = conversation, options, model
        self.tool_use = conversation.plan(find_format(model.chat_template), options.to_grammar())

    def to_request(self, ids: list[int], edited: GenerationOptions | None = None) -> GenerationRequest:
        """`ids` are the prompt's. `edited` are the options as a user's handler has left them."""
        options, tools = edited or self.options, self.tool_use
        request = options.to_request("messages", ids, tools.grammar if tools else options.to_grammar(), self._model)
        is_open = options.max_tokens == UNLIMITED and "max_tokens" not in self.options.model_fields_set
        usual = max((is_open and self._model.default_max_tokens) or UNLIMITED, options.min_tokens)
        changes = {
            "max_new_tokens": min(request.max_new_tokens, usual),
            "skip_special_tokens": request.skip_special_tokens and not tools,  # some formats mark calls with them
            "images": self.conversation.images,
        }
        return request.model_copy(update=changes)
