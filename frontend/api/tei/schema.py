"""TEI's requests, and for the OpenAPI document its replies."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from frontend.api.encoding import Sources
from frontend.api.tgi.shapes import ServerInfo
from frontend.http.framing import ReplySchema
from protocol.json.schema import Schema, as_batch, as_list
from protocol.tokenizer.tokenizer import Side
from protocol.wire.encoder_info import EncoderInfo, Source

Texts = Annotated[list[str], Field(fail_fast=True)]
TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2, fail_fast=True)]


class Truncation(Schema):
    truncate: bool | None = None
    truncation_direction: Literal["Right", "Left", "right", "left"] = "Right"

    def cut(self, model: EncoderInfo) -> Side | None:
        return model.cut(self.truncate, "left" if self.truncation_direction.lower() == "left" else "right")


class Prompted(Truncation):
    prompt_name: str | None = None


class EmbedAll(Prompted):
    inputs: Sources


class Embed(EmbedAll):
    normalize: bool = True
    dimensions: int | None = None


class Rerank(Truncation):
    query: str
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


class Predict(Truncation):
    inputs: str | Annotated[Texts, Field(max_length=2)] | Annotated[list[TextOrPair], Field(fail_fast=True)]
    raw_scores: bool = False

    @property
    def is_batch(self) -> bool:
        """A list of two strings is one pair."""
        return not isinstance(self.inputs, str) and all(isinstance(entry, list) for entry in self.inputs)

    def sources(self) -> list[Source]:
        entries: Any = self.inputs if self.is_batch else [as_list(self.inputs)]
        return [entry[0] if len(entry) == 1 else (entry[0], entry[1]) for entry in entries]


class Sentences(Schema):
    source_sentence: str
    sentences: Texts


class Similarity(Schema):
    inputs: Sentences
    parameters: Prompted = Prompted()


class TokenizeTexts(Schema):
    inputs: Annotated[Texts, BeforeValidator(as_list, str | list[str])]
    add_special_tokens: bool = True
    prompt_name: str | None = None


def _as_id_lists(value: object) -> list[Any]:
    if not isinstance(value, list) or any(isinstance(entry, str) for entry in value):
        raise ValueError("must be a list of token ids, or a list of such lists")
    return as_batch(value)


class Decode(Schema):
    ids: Annotated[list[Any], BeforeValidator(_as_id_lists, list[int] | list[list[int]])]
    skip_special_tokens: bool = True


class RankedText(ReplySchema):
    index: int
    score: float
    text: str | None = None


class Prediction(ReplySchema):
    score: float
    label: str


class EncoderToken(ReplySchema):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class EncoderServerInfo(ServerInfo):
    model_dtype: str
    served_model_name: str
    model_type: dict[Literal["embedding", "classifier", "reranker"], dict[str, Any]]
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: None
    auto_truncate: bool
    tokenization_workers: int
