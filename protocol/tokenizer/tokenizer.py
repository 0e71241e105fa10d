"""The model's tokenizer, through the `tokenizers` library alone."""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import tokenizers

from protocol.tokenizer.control import BREAK, ControlTokens

Side = Literal["left", "right"]

# The library does not save this setting, so a definition carries it among the keys of its model, which may be any.
_SPLITS_SPECIAL_TOKENS = b'"split_special_tokens":true'


class Span(NamedTuple):
    """A token, and where it stands in the text's UTF-8 bytes."""

    id: int
    text: str
    start: int
    stop: int
    is_added: bool  # by the tokenizer, so it stands nowhere


class Tokenizer:
    """Safe to use from any thread."""

    def __init__(self, definition: bytes) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        # Some files were saved with these on, and would cut or pad prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = _SPLITS_SPECIAL_TOKENS in definition
        self.vocab_size: int = self._backend.get_vocab_size()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    @functools.cached_property
    def control(self) -> ControlTokens:
        added = self._backend.get_added_tokens_decoder()
        return ControlTokens({token.content: at for at, token in added.items() if token.content}, self.special_ids)

    @classmethod
    @functools.lru_cache(maxsize=4)
    def wrap(cls, backend: tokenizers.Tokenizer) -> "Tokenizer":
        """A copy of the backend of a transformers tokenizer."""
        return cls(backend.to_str().encode())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_with_breaks(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """No token spans a `BREAK`."""
        first, *others = text.split(BREAK)
        ids = self.encode(first, add_special_tokens)
        # SentencePiece puts a space before a text. With a newline in front, that one gets it instead.
        newline = self.encode("\n", False) if others and self.name_of(self.encode("a", False)[0]) != "a" else []
        pieces = ["\n" + piece for piece in others] if newline else others
        for piece, encoding in zip(
            others, self._backend.encode_batch_fast(pieces, add_special_tokens=False), strict=True
        ):
            is_apart = encoding.ids[: len(newline)] == newline
            ids += encoding.ids[len(newline) :] if is_apart else self.encode(piece, False)
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """As in the middle of a prompt."""
        return self.encode_with_breaks(BREAK + text)

    def encode_for_encoder(self, texts: list[str]) -> tuple[list[int], list[int]]:
        """The ids and type ids of a text or a pair."""
        (encoding,) = self._backend.encode_batch_fast([texts[0] if len(texts) == 1 else tuple(texts)])
        return encoding.ids, encoding.type_ids

    def spans(self, text: str, add_special_tokens: bool = True) -> list[Span]:
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets = list(itertools.accumulate((len(character.encode()) for character in text), initial=0))
        return [
            Span(
                token,
                self.name_of(token) if part is None else text[start:stop],
                offsets[start],
                offsets[stop],
                part is None,
            )
            for token, (start, stop), part in zip(encoding.ids, encoding.offsets, encoding.sequence_ids, strict=True)
        ]

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def vocabulary(self) -> dict[str, int]:
        ids: dict[str, int] = self._backend.get_vocab()
        return ids

    def id_of(self, name: str) -> int | None:
        token: int | None = self._backend.token_to_id(name)
        return token

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def decode_long(self, ids: Sequence[int]) -> str:
        """Without the GIL."""
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text
