"""What a handler that takes typed requests says of its model, in the output of the warm-up call."""

from typing import Self

from pydantic import Field

from protocol.errors import InvalidRequest
from protocol.generation import MAX_CHARACTERS_PER_TOKEN, ModelLimits
from protocol.grammar import Grammar
from protocol.images import ImageLimits, ImageSource
from protocol.json_shape import count_characters
from protocol.text.chat import ChatTemplate, Conversation


class ModelInfo(ModelLimits):
    sampling_defaults: dict[str, float] = Field(default_factory=dict)  # the model's own, by the names in `Sampling`
    chat_template: ChatTemplate = ChatTemplate()
    default_max_tokens: int | None = None  # for a chat
    takes_grammars: bool = False
    image_placeholder: str | None = None  # what stands for an image in a prompt, if the model takes any
    image_limits: ImageLimits = ImageLimits()

    def taking_images(self, placeholder: str, limits: ImageLimits) -> Self:
        template = self.chat_template.model_copy(update={"takes_parts": True})
        return self.with_template(template).model_copy(
            update={"image_placeholder": placeholder, "image_limits": limits}
        )

    def with_template(self, template: ChatTemplate) -> Self:
        return self.model_copy(update={"chat_template": template})

    def split_images(self, field: str, text: str) -> tuple[str, list[ImageSource]]:
        """TGI's markup. To a model that takes no images, it is text."""
        placeholder = self.image_placeholder
        return self.image_limits.split_markup(field, text, placeholder) if placeholder else (text, [])

    def render_chat(self, conversation: Conversation) -> str:
        self.check_chat(conversation)  # first, since copying megabytes into a prompt would hold the GIL
        return self.chat_template.render(conversation)

    def check_grammar(self, grammar: Grammar | None) -> None:
        if grammar and not self.takes_grammars:
            raise InvalidRequest(grammar.field, "this model's handler cannot constrain its output")

    def check_chat(self, conversation: Conversation) -> None:
        if (images := conversation.images) and not self.image_placeholder:
            raise InvalidRequest(images[0].field, "this model takes no images")
        self.image_limits.check(images)
        limit = self.max_model_len * MAX_CHARACTERS_PER_TOKEN
        if count_characters(conversation.shown(), limit) > limit:
            raise self.too_long("messages", f"has more than {limit} characters")
