"""The typed request of an encoder: token ids in, one row of numbers for each input out."""

from collections.abc import Iterator
from typing import NamedTuple

import msgpack
from pydantic import BaseModel

from protocol.errors import InvalidRequest
from protocol.json.schema import as_list

MAX_INPUTS = 2048  # in one request, on routes that have no lower limit of their own
TRUNCATED_HEADER = "x-truncated-inputs"  # how many inputs of a request were cut, if any


class EncoderInput(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    unpooled: int = 0  # leading tokens that pooling leaves out


class EncodingRequest(BaseModel):
    """The answer is little-endian float32, row after row: vectors, or a classifier's logits."""

    inputs: list[EncoderInput]
    dimensions: int | None = None  # cuts each row, before it is normalised
    normalize: bool = False
    pools: bool = True  # else there is a row for each token: its last state

    @property
    def input_tokens(self) -> int:
        return sum(len(each.ids) for each in self.inputs)

    def encode(self) -> bytes:
        packed: bytes = msgpack.packb({key: value for key, value in vars(self).items() if key != "pools" or not value})
        return packed

    @classmethod
    def decode(cls, packed: bytes) -> "EncodingRequest":
        return cls.model_validate(msgpack.unpackb(packed))


def is_bare_array(body: bytes | bytearray) -> bool:
    return body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")


def read_texts(given: object) -> list[str]:
    """The inputs of an embedder on DJL's routes."""
    texts = as_list(given)
    if not (isinstance(texts, list) and 0 < len(texts) <= MAX_INPUTS and all(isinstance(text, str) for text in texts)):
        raise InvalidRequest("inputs", f"must be a string, or a list of 1 to {MAX_INPUTS} strings")
    return texts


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
