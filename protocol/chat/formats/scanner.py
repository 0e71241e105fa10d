"""Regex matching over text that is still arriving.

A reader is a generator that yields whenever it needs more text. So it reads like a parser of whole texts, and what it
finds does not depend on how the text was cut into pieces.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[str], object]
Found = regex.Match[str] | None


class Scanner:
    """A pattern must not be able to go on once it has matched, as one that ends in a repeat could."""

    def __init__(self) -> None:
        self.at = 0
        self.has_ended = False
        self.was_cut = False  # it ended, but not because the model was done
        self.keeps_text = False  # then `at` may be set back
        self._text = ""

    def feed(self, text: str) -> None:
        if not self.keeps_text:
            self._text, self.at = self._text[self.at :], 0
        self._text += text

    def peek(self, pattern: str) -> Reading[Found]:
        compiled = _compile(pattern)
        while (found := compiled.match(self._text, self.at, partial=not self.has_ended)) and found.partial:
            yield
        return found

    def take(self, *patterns: str) -> Reading[Found]:
        """The first that matches here. A group named `next` is looked at, but not taken."""
        for pattern in patterns:
            if found := (yield from self.peek(pattern)):
                self.at = found.start("next") if "next" in found.re.groupindex else found.end()
                return found
        return None

    def until(self, pattern: str, emit: Emit = len, drops_begun: bool = False) -> Reading[Found]:
        """Pass on the text before the next match, or all of it. What may begin a match is held back meanwhile."""
        compiled = _compile(pattern)
        while True:
            found = compiled.search(self._text, self.at, partial=drops_begun or not self.has_ended)
            start, self.at = self.at, found.start() if found else len(self._text)
            if self.at > start:
                emit(self._text[start : self.at])
            if found and not found.partial:
                return found
            if self.has_ended:
                self.at = len(self._text)
                return None
            yield

    def through(self, pattern: str, emit: Emit = len) -> Reading[Found]:
        """For an end that must come. It is taken, and so is the part of it that the text ends in."""
        if found := (yield from self.until(pattern, emit, drops_begun=True)):
            self.at = found.end()
        return found

    def drop_if_begun(self, pattern: str) -> bool:
        """Drop the last of the text, if it ends on the way to a match."""
        found = self.has_ended and _compile(pattern).match(self._text, self.at, partial=True)
        if is_begun := bool(found and found.partial):
            self.at = len(self._text)
        return is_begun


_compile = functools.lru_cache(maxsize=1024)(regex.compile)
