"""Find stop strings in text that arrives in pieces."""

import bisect


class StopStrings:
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
