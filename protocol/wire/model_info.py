"""What a handler that takes typed requests says of its model, in the output of the warm-up call."""

from typing import Self

from pydantic import BaseModel, Field

from protocol.config.media import ImageLimits, ImageSource
from protocol.config.settings import ChatSettings
from protocol.errors import InvalidRequest
from protocol.wire.generation import ModelLimits
from protocol.wire.grammar import Grammar


class ChatTemplate(BaseModel):
    source: str | None = None
    special_tokens: dict[str, str] = {}  # as in {"bos_token": "<s>"}
    takes_parts: bool = False  # a vision-language model's expects each content as a list


class ModelInfo(ModelLimits):
    sampling_defaults: dict[str, float] = Field(default_factory=dict)  # the model's own, by the names in `Sampling`
    model_type: str = ""  # as in `config.json`
    chat_template: ChatTemplate = ChatTemplate()
    default_max_tokens: int | None = None  # for a chat
    takes_grammars: bool = False
    takes_markup: bool = False  # in grammars: the model's own formats for thoughts and calls. Also `kept_ids`.
    chat_settings: ChatSettings = ChatSettings()
    image_placeholder: str | None = None  # what stands for an image in a prompt, if the model takes any
    image_limits: ImageLimits = ImageLimits()
    decoder_prompt: tuple[int, ...] = ()  # if the model has an encoder. Prompt and answer then each have the context.

    def count_before_answer(self, prompt_ids: list[int]) -> int:
        return len(self.decoder_prompt or prompt_ids)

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

    def check_grammar(self, grammar: Grammar | None) -> None:
        if grammar and not self.takes_grammars:
            raise InvalidRequest(grammar.field, "this model's handler cannot constrain its output")
