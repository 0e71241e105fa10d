"""What a handler that takes encodings says of its model, and how texts become its inputs."""

from typing import Literal

from pydantic import Field

from protocol.encoding import EncoderInput
from protocol.errors import InvalidRequest, shorten
from protocol.generation import MAX_CHARACTERS_PER_TOKEN, ModelLimits
from protocol.text.tokenizer import Side, Tokenizer

EncoderKind = Literal["embedding", "classifier", "reranker"]
Source = str | tuple[str, str] | list[int]  # a text, a pair of texts, or token ids


class EncoderInfo(ModelLimits):
    """`max_model_len` bounds an input."""

    kind: EncoderKind
    width: int  # of a row
    pooling: str = "cls"
    labels: list[str] = Field(default_factory=list)
    prompts: dict[str, str] = Field(default_factory=dict)
    pools_prompt: bool = True
    lowers_case: bool = False
    auto_truncate: bool = True
    max_batch_tokens: int = 1024
    max_client_batch_size: int = 32
    batches_raw_calls: bool = False

    def cut(self, truncate: bool | None = None, side: Side = "right") -> Side | None:
        return side if (self.auto_truncate if truncate is None else truncate) else None

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self.width:
            raise InvalidRequest("dimensions", f"must be from 1 to {self.width}")

    def prompt_named(self, name: str | None) -> str:
        if name is not None and name not in self.prompts:
            raise InvalidRequest("prompt_name", f"{shorten(repr(name))} is not one of {list(self.prompts)}")
        return self.prompts[name] if name is not None else ""

    def tokenize(
        self, tokenizer: Tokenizer, field: str, source: Source, cut: Side | None, prompt: str = ""
    ) -> EncoderInput:
        """`cut` is the side from which an input that is too long loses tokens. With none it is refused."""
        limit = min(self.max_model_len, self.max_prompt_tokens or self.max_model_len)
        if not source or (isinstance(source, tuple) and not all(source)):
            raise InvalidRequest(field, "must not be empty", "empty")
        if isinstance(source, list) and not prompt:
            ids = source[-limit:] if cut == "left" else source[:limit] if cut else source
            self.check_ids(field, ids)
            type_ids = [0] * len(ids)
        else:
            if isinstance(source, list):
                self.check_ids(field, source)
                source = tokenizer.decode(source)
            texts = [
                self._trim(field, text, cut) for text in (source if isinstance(source, tuple) else [prompt + source])
            ]
            ids, type_ids = tokenizer.encode_for_encoder(texts, limit, cut)
        if not 0 < len(ids) <= limit:
            raise InvalidRequest(field, f"has {len(ids)} tokens; it must have 1 to {limit}", "context_length_exceeded")
        unpooled = len(tokenizer.encode(prompt)) - 1 if prompt and not self.pools_prompt else 0
        return EncoderInput(ids, type_ids, min(unpooled, len(ids) - 1))

    def _trim(self, field: str, text: str, cut: Side | None) -> str:
        """Megabytes are not tokenised only to be dropped."""
        most = self.max_model_len * MAX_CHARACTERS_PER_TOKEN
        text = text[-most:] if cut == "left" else text[:most] if cut else text
        self.check_length(field, len(text))
        return text.lower() if self.lowers_case else text
