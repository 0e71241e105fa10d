"""Turn tokens into text one at a time, so that the pieces join to what decoding them together gives."""

from protocol.tokenizer.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_TOKENS = 4  # UTF-8 takes up to four bytes
_LONGEST_WINDOW = 64


class Detokenizer:
    """A token's text depends on its neighbours: decoders strip a leading space, and characters span tokens.

    So each token is decoded in a window that begins with earlier ones, and only what the text grew by is returned.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int]) -> None:
        self._decode = tokenizer.decode
        self._returned = 0  # characters of the window's text
        # The window must begin with a whole character, or a byte-fallback decoder spoils the bytes that follow.
        tails = [context[-size:] for size in range(_MAX_CHARACTER_TOKENS, 0, -1)]
        self._restart(min(tails, key=lambda tail: self._decode(tail).count(_INCOMPLETE)))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(_INCOMPLETE)
        new = settled[self._returned :]
        self._returned += len(new)
        if new and settled == text:
            self._restart(self._window[self._context_size :])
        elif len(self._window) > _LONGEST_WINDOW:
            new += self._shorten_window(text)
        return new

    def flush(self) -> str:
        """What is held back at the end: the replacement characters of bytes that were never completed."""
        return self._decode(self._window)[self._returned :]

    def peek(self, token: int) -> str:
        """The text that a token would have on its own, at this place in the answer."""
        context = self._window[: self._context_size]
        return self._decode([*context, token])[len(self._decode(context)) :]

    def _shorten_window(self, text: str) -> str:
        """Bytes that never make a character would grow it for ever. Returns those that no later byte can complete."""
        held = min(len(text) - self._returned, _MAX_CHARACTER_TOKENS - 1)
        given_up = text[self._returned : len(text) - held]
        self._restart(self._window[-_LONGEST_WINDOW // 4 :])
        self._returned = max(0, self._returned - held)
        return given_up

    def _restart(self, context: list[int]) -> None:
        self._window, self._context_size, self._returned = context, len(context), len(self._decode(context))
