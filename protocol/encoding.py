"""The typed request of an encoder: token ids in, one row of numbers for each input out."""

from collections.abc import Iterator
from typing import NamedTuple

import msgpack
from pydantic import BaseModel

MAX_INPUTS = 2048  # in one request, on routes that have no lower limit of their own


class EncoderInput(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    unpooled: int = 0  # leading tokens that pooling leaves out


class EncodingRequest(BaseModel):
    """The answer is little-endian float32, row after row: vectors, or a classifier's logits."""

    inputs: list[EncoderInput]
    dimensions: int | None = None  # cuts each row, before it is normalised
    normalize: bool = False

    @property
    def input_tokens(self) -> int:
        return sum(len(each.ids) for each in self.inputs)

    def encode(self) -> bytes:
        packed: bytes = msgpack.packb(vars(self))
        return packed

    @classmethod
    def decode(cls, packed: bytes) -> "EncodingRequest":
        return cls.model_validate(msgpack.unpackb(packed))


def split_by_tokens(inputs: list[EncoderInput], budget: int) -> Iterator[list[EncoderInput]]:
    """In order, in runs of at most `budget` tokens. An input that is longer still stands alone."""
    start = tokens = 0
    for index, each in enumerate(inputs):
        if tokens and tokens + len(each.ids) > budget:
            yield inputs[start:index]
            start, tokens = index, 0
        tokens += len(each.ids)
    if inputs:
        yield inputs[start:]
