"""Turn tokens into text one at a time, up to a stop string. The pieces join to what decoding them together gives."""

import bisect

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


class StopStrings:
    """Finds them in text that arrives in pieces."""

    def __init__(self, stops: list[str], keep: bool, only_at_ends: bool = False) -> None:
        """With `only_at_ends`, a stop string counts only where a piece ends."""
        self._only_at_ends = only_at_ends
        self._stops = sorted(stops)
        self._keep = keep
        self._tail = ""  # the end of the text so far, where it may be the start of a stop string

    def push(self, piece: str) -> tuple[str, bool]:
        """Return the text that is safe to send, and whether a stop string ended it."""
        if not self._stops:
            return piece, False
        text, sent = self._tail + piece, len(self._tail) if self._keep else 0
        # The match that ends first wins, so the result does not depend on how the text was cut into pieces.
        if matches := [(start + len(stop), start) for stop in self._stops if (start := self._find(text, stop)) >= 0]:
            end, start = min(matches)
            self._tail = ""
            return text[sent : end if self._keep else start], True
        undecided = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._tail = text[undecided:]
        return piece if self._keep else text[:undecided], False

    def flush(self) -> str:
        """The text still held back when the answer ends for another reason."""
        return "" if self._keep else self._tail

    def _find(self, text: str, stop: str) -> int:
        return text.find(stop, max(0, len(text) - len(stop)) if self._only_at_ends else 0)

    def _begins_a_stop(self, text: str) -> bool:
        """Of sorted strings, those that begin with it come right after it."""
        following = bisect.bisect_right(self._stops, text)
        return following < len(self._stops) and self._stops[following].startswith(text)
