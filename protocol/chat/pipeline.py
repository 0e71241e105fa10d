"""A chat, from its conversation to its typed request. `template` makes the prompt, and `answer` reads the tokens."""

from typing import Annotated

from pydantic import AliasChoices, Field, PositiveInt

from protocol.chat.answer import AnswerPlan
from protocol.chat.conversation import Conversation
from protocol.chat.formats.patterns import MarkerTokens
from protocol.chat.options import GenerationOptions
from protocol.chat.template.prompt import Prompt
from protocol.wire.generation import UNLIMITED, GenerationRequest, TopLogprobs, minus_one_is_unlimited
from protocol.wire.grammar import MAX_GRAMMAR_CHARACTERS, PLAIN_CALLS, Grammar
from protocol.wire.model_info import ModelInfo

# Left to itself a model would answer in prose. With that ruled out, it would rather call a tool again than begin JSON.
_AFTER_TOOLS = (
    "Once you have the results that you need, call no more tools. Answer with JSON that follows this schema: "
)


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
        self._tools, grammar = conversation.plan(), options.to_grammar()
        self._is_bound = bool(grammar or (self._tools and self._tools.must_call))
        if conversation.tools and grammar and grammar.json_schema:
            conversation.instruct(_AFTER_TOOLS + grammar.json_schema)

    def plan_answer(self, prompt: Prompt) -> AnswerPlan:
        markup = prompt.markup if self._tools else prompt.markup._replace(tool_format="")
        if self._is_bound and not self._model.takes_markup:  # its grammars begin with the answer, and calls are JSON
            markup = markup._replace(
                tool_format=PLAIN_CALLS, thought_format="", is_in_thought=False, tokens=MarkerTokens()
            )
        fields = self._model.chat_settings.thought_fields if self.conversation.include_reasoning else ()
        return AnswerPlan(markup, self._tools, self._is_bound, fields)

    def to_request(self, prompt: Prompt, ids: list[int], edited: GenerationOptions | None = None) -> GenerationRequest:
        """`ids` are the prompt's. `edited` are the options as a user's handler has left them."""
        options, model, plan = edited or self.options, self._model, self.plan_answer(prompt)
        clamps = model.chat_settings.clamp_max_tokens
        request = options.to_request(self.conversation.field, ids, self._grammar(plan, options), model, clamps)
        is_open = options.max_tokens == UNLIMITED and "max_tokens" not in self.options.model_fields_set
        usual = max((is_open and model.default_max_tokens) or UNLIMITED, options.min_tokens)
        markers = sorted(token for _, token in plan.markup.tokens)
        changes = {
            "max_new_tokens": min(request.max_new_tokens, usual),
            "skip_special_tokens": request.skip_special_tokens and (model.takes_markup or not markers),
            "kept_ids": markers,
            "images": prompt.images,
        }
        return request.model_copy(update=changes)

    def _grammar(self, plan: AnswerPlan, options: GenerationOptions) -> Grammar | None:
        markup, tools, answer = plan.markup, plan.tools, options.to_grammar()
        budget = self.conversation.thinking_token_budget if markup.thought_format else -1
        if not (answer or plan.is_bound or (self._model.takes_markup and (tools or budget >= 0))):
            return None
        if not answer or (tools and tools.must_call):
            answer = Grammar(field="tools" if tools else "thinking_token_budget", allows_text=not plan.is_bound)
        parts = {
            "thought_format": markup.thought_format,
            "is_in_thought": markup.is_in_thought,
            "thought_budget": budget,
        }
        if not tools:
            return answer.model_copy(update=parts)
        room = MAX_GRAMMAR_CHARACTERS // options.sequences - answer.size
        for_calls = {
            "calls": tools.schemas(room if self._model.chat_settings.check_tool_arguments else 0),
            "allows_several_calls": tools.allows_several,
            "tool_format": markup.tool_format,
            "lenient_tools": tuple(name for name, function in tools.functions.items() if not function.strict),
        }
        return answer.model_copy(update=parts | for_calls).checked()
