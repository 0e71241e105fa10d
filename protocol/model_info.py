"""What a handler that takes typed requests says of its model, in the output of the warm-up call."""

from pydantic import Field

from protocol.generation import ModelLimits
from protocol.text.chat import ChatTemplate, Conversation


class ModelInfo(ModelLimits):
    sampling_defaults: dict[str, float] = Field(default_factory=dict)  # the model's own, by the names in `Sampling`
    chat_template: ChatTemplate = ChatTemplate()

    def render_chat(self, conversation: Conversation) -> str:
        self.check_chat(conversation)  # first, since copying megabytes into a prompt would hold the GIL
        return self.chat_template.render(conversation)

    def check_chat(self, conversation: Conversation) -> None:
        self.check_length("messages", sum(len(message.content) for message in conversation.messages))
