"""A model's tokenizer, and those that its adapters bring."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from protocol.errors import InvalidRequest, LoadError
from protocol.system.file_digests import digest_of_folder
from protocol.tokenizer.folder import has_vocabulary, read_tokenizer
from protocol.tokenizer.tokenizer import Tokenizer

Result = TypeVar("Result")
Work = Callable[[Tokenizer], Result]  # it must pickle, so no closures


class AdapterTokenizer(NamedTuple):
    name: str
    folder: Path
    max_input_len: int | None = None
    version: int = 0  # a folder is read again when this changes
    digest: str | None = None  # of the files that the workers have


class TokenizerSet:
    def __init__(self, definition: bytes, max_adapters: int) -> None:
        self.base = Tokenizer(definition)
        self._max_adapters = max_adapters
        self._of_adapter = functools.lru_cache(max_adapters)(self._read_as_registered)

    def __reduce__(self) -> tuple[type["TokenizerSet"], tuple[bytes, int]]:
        return TokenizerSet, (self.base.definition, self._max_adapters)

    def of(self, adapter: AdapterTokenizer | None) -> Tokenizer:
        return self._of_adapter(adapter) if adapter else self.base

    def _read_as_registered(self, adapter: AdapterTokenizer) -> Tokenizer:
        tokenizer = self._read(adapter)
        if adapter.digest and digest_of_folder(adapter.folder) != adapter.digest:
            raise InvalidRequest(
                "adapter", f"the files of {adapter.name} have changed; update it to serve the new ones"
            )
        return tokenizer

    def outcome_of(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result | Exception:
        """For a caller in another process, who raises the error there."""
        try:
            return work(self.of(adapter))
        except Exception as error:
            return error

    def _read(self, adapter: AdapterTokenizer) -> Tokenizer:
        """As the worker does, which on this machine has left the result in the cache."""
        try:
            return Tokenizer(read_tokenizer(adapter.folder).definition) if has_vocabulary(adapter.folder) else self.base
        except (OSError, LoadError) as error:
            raise InvalidRequest("adapter", f"cannot read the tokenizer of {adapter.name}: {error}") from None
