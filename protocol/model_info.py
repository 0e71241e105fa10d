"""What a handler that takes typed requests says of its model, in the output of the warm-up call."""

from pydantic import Field

from protocol.errors import InvalidRequest
from protocol.generation import ModelLimits
from protocol.grammar import Grammar
from protocol.text.chat import ChatTemplate, Conversation


class ModelInfo(ModelLimits):
    sampling_defaults: dict[str, float] = Field(default_factory=dict)  # the model's own, by the names in `Sampling`
    chat_template: ChatTemplate = ChatTemplate()
    default_max_tokens: int | None = None  # for a chat
    takes_grammars: bool = False

    def render_chat(self, conversation: Conversation) -> str:
        self.check_chat(conversation)  # first, since copying megabytes into a prompt would hold the GIL
        return self.chat_template.render(conversation)

    def check_grammar(self, grammar: Grammar | None) -> None:
        if grammar and not self.takes_grammars:
            raise InvalidRequest(grammar.field, "this model's handler cannot constrain its output")

    def check_chat(self, conversation: Conversation) -> None:
        self.check_length("messages", _count_characters(conversation.model_dump(include={"messages", "tools"})))


def _count_characters(value: object) -> int:
    match value:
        case str():
            return len(value)
        case list():
            return sum(map(_count_characters, value))
        case dict():
            return sum(map(_count_characters, value.values()))
    return 0
