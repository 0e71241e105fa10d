"""The model's tokenizer, through the `tokenizers` library alone."""

import functools
from collections.abc import Sequence

import tokenizers


class Tokenizer:
    """Safe to use from any thread."""

    def __init__(self, definition: bytes) -> None:
        """`definition` is the content of a `tokenizer.json`."""
        self.definition = definition
        self._backend = tokenizers.Tokenizer.from_buffer(definition)
        # Some files were saved with these on, and would cut or pad prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    @classmethod
    @functools.lru_cache(maxsize=4)
    def wrap(cls, backend: tokenizers.Tokenizer) -> "Tokenizer":
        """A copy of the backend of a transformers tokenizer."""
        return cls(backend.to_str().encode())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text
