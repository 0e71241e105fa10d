"""What a handler that takes typed requests says of its model, in the output of the warm-up call."""

from pydantic import Field

from protocol.generation import ModelLimits
from protocol.text.chat import ChatTemplate


class ModelInfo(ModelLimits):
    sampling_defaults: dict[str, float] = Field(default_factory=dict)  # the model's own, by the names in `Sampling`
    chat_template: ChatTemplate = ChatTemplate()
