"""What a handler that takes encodings says of its model, and how texts become its inputs."""

from typing import Literal, TypeVar

from pydantic import Field

from protocol.errors import InvalidRequest, shorten
from protocol.tokenizer.tokenizer import Side, Tokenizer
from protocol.wire.encoding import EncoderInput
from protocol.wire.generation import MAX_CHARACTERS_PER_TOKEN, ModelLimits

EncoderKind = Literal["embedding", "classifier", "reranker"]
Source = str | tuple[str, str] | list[int]  # a text, a pair of texts, or token ids
Entries = TypeVar("Entries", str, list[int], range)


class EncoderInfo(ModelLimits):
    """`max_model_len` bounds an input."""

    kind: EncoderKind
    width: int  # of a row
    token_width: int = 0  # of a token's state, if the handler takes requests that do not pool
    pooling: str = "cls"
    labels: list[str] = Field(default_factory=list)
    prompts: dict[str, str] = Field(default_factory=dict)
    pools_prompt: bool = True
    lowers_case: bool = False
    # These three are for DJL's routes.
    normalize: bool = True
    sigmoid: bool = True
    flattens: bool = False  # a lone text gets a vector, not a list of one
    auto_truncate: bool = True
    max_batch_tokens: int = 1024
    max_client_batch_size: int = 32
    batches_raw_calls: bool = False  # DJL's routes give vectors, not a pipeline's output

    @property
    def max_characters(self) -> int:
        return self.max_model_len * MAX_CHARACTERS_PER_TOKEN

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
        self, tokenizer: Tokenizer, source: Source, field: str, cut: Side | None, prompt: str = ""
    ) -> tuple[EncoderInput, bool]:
        """The input, and whether it was too long. It then loses tokens from the side `cut`, or with none is refused."""
        limit = min(self.max_model_len, self.max_prompt_tokens or self.max_model_len)
        if not source or (isinstance(source, tuple) and not all(source)):
            raise InvalidRequest(field, "must not be empty", "empty")
        if isinstance(source, list) and not prompt:
            ids = _keep(source, limit, cut)
            self.check_ids(field, ids)
            type_ids, is_cut = [0] * len(ids), len(ids) < len(source)
        else:
            texts, is_cut = self._read_texts(tokenizer, source, field, cut, prompt)
            ids, type_ids = tokenizer.encode_for_encoder(texts)
            if cut and len(ids) > limit:
                (ids, type_ids), is_cut = _truncate(tokenizer, texts, ids, type_ids, limit, cut), True
        if not 0 < len(ids) <= limit:
            raise self.too_long(field, f"has {len(ids)} tokens; it must have 1 to {limit}")
        unpooled = len(tokenizer.encode(prompt)) - 1 if prompt and not self.pools_prompt else 0
        return EncoderInput(ids, type_ids, min(unpooled, len(ids) - 1)), is_cut

    def _read_texts(
        self, tokenizer: Tokenizer, source: Source, field: str, cut: Side | None, prompt: str
    ) -> tuple[list[str], bool]:
        """Megabytes are not tokenised only to be dropped, so this may cut too."""
        most = self.max_characters
        if isinstance(source, list):
            self.check_ids(field, source)
            texts, is_cut = [tokenizer.decode_long(_keep(source, most, cut))], len(source) > most
        else:
            texts, is_cut = list(source) if isinstance(source, tuple) else [source], False
        longest = len(prompt) + max(map(len, texts))
        if not cut:
            self.check_length(field, longest)
        texts = [_keep(prompt + _keep(text, most, cut), most, cut) for text in texts]
        return [text.lower() for text in texts] if self.lowers_case else texts, is_cut or longest > most


def _keep(entries: Entries, count: int, cut: Side | None) -> Entries:
    return entries[max(0, len(entries) - count) :] if cut == "left" else entries[:count] if cut else entries


def _truncate(
    tokenizer: Tokenizer, texts: list[str], ids: list[int], type_ids: list[int], limit: int, cut: Side
) -> tuple[list[int], list[int]]:
    """Special tokens stay, and a pair loses from its longer text first, as in the `tokenizers` library.

    That library also builds all that it cuts off, for a pair every piece of one text with every piece of the other.
    """
    bodies = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    room = max(0, limit - len(ids) + sum(map(len, bodies)))
    counts = [room]
    if len(bodies) == 2:
        shorter = min(*map(len, bodies), room // 2)
        counts = [room - shorter, shorter] if len(bodies[0]) > len(bodies[1]) else [shorter, room - shorter]
    kept: list[int] = []
    end = 0
    for body, count in zip(bodies, counts, strict=True):
        start = next(at for at in range(end, len(ids) + 1) if ids[at : at + len(body)] == body)
        kept += range(end, start)
        kept += _keep(range(start, end := start + len(body)), count, cut)
    kept += range(end, len(ids))
    return [ids[at] for at in kept], [type_ids[at] for at in kept]
