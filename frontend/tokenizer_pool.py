"""Tokenise prompts off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from protocol.text.tokenizer import Tokenizer

Result = TypeVar("Result")

# A text this short takes less time to encode than to hand to a thread.
_INLINE_CHARACTERS = 512


class TokenizerPool:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.special_ids = tokenizer.special_ids
        self._threads = ThreadPoolExecutor(size, "tokenizer")

    async def run(self, characters: int, work: Callable[[Tokenizer], Result]) -> Result:
        """`characters` is how much text the work covers."""
        if characters <= _INLINE_CHARACTERS:
            return work(self._tokenizer)
        return await asyncio.wrap_future(self._threads.submit(work, self._tokenizer))

    async def encode_async(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        return await self.run(len(prompt), lambda tokenizer: tokenizer.encode(prompt, add_special_tokens))

    async def decode_async(self, ids: list[int]) -> str:
        return await self.run(len(ids), lambda tokenizer: tokenizer.decode_long(ids))
