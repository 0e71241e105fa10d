"""Tokenise prompts off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from protocol.text.tokenizer import Tokenizer

# A text this short takes less time to encode than to hand to a thread.
_INLINE_CHARACTERS = 512


class TokenizerPool:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._threads = ThreadPoolExecutor(size, "tokenizer")

    async def encode_async(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        if len(prompt) <= _INLINE_CHARACTERS:
            return self._tokenizer.encode(prompt, add_special_tokens)
        return await asyncio.wrap_future(self._threads.submit(self._tokenizer.encode, prompt, add_special_tokens))

    async def decode_async(self, ids: list[int]) -> str:
        return await asyncio.wrap_future(self._threads.submit(self._tokenizer.decode, ids))
