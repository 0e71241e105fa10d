"""The notation of the formats' rows. One pattern gives the text to write, and the regex for a reader or a grammar.

A pattern is literal text, with three exceptions. `$name` and the like are slots. Whitespace is written as it stands,
but any short run of it is read, or none. `~` is such a run that is not written.
"""

import re
from collections.abc import Iterable

Spellings = str | tuple[str, ...]  # of one thing. The first is the one that we write.

GAP = r"[\x20\t\r\n]{0,8}"  # bounded, or a model under a grammar could pad for ever

_PARTS = re.compile(r"(\$[a-z_]+|[\s~]+)")
_SLOTS = {"id": "[a-zA-Z0-9]{9}"}
_FIRST_STAND_IN = 0xD800  # no decoder gives a lone surrogate


def spellings(given: Spellings) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else given


def write(given: Spellings, **slots: str) -> str:
    parts = _PARTS.split(spellings(given)[0])
    return "".join(slots[part[1:]] if part[:1] == "$" else part.replace("~", "") for part in parts)


def to_regex(pattern: str, is_tight: bool = False, /, **slots: str) -> str:
    """Each slot is given as a regex. Both Python and llguidance read the result.

    A tight one allows hardly other whitespace than is written, so that a call looks the same in the next prompt.
    """

    def gap(part: str) -> str:
        return rf"(?:{escape(write(part))}|[\x20\n])?" if is_tight else GAP

    return "".join(
        (_SLOTS | slots)[part[1:]] if part[:1] == "$" else gap(part) if index % 2 else escape(part)
        for index, part in enumerate(_PARTS.split(pattern))
    )


def escape(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_\x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text)


def either(regexes: Iterable[str]) -> str:
    return f"(?:{'|'.join(regexes) or '(?!)'})"


class MarkerTokens(frozenset[tuple[str, int]]):
    """The parts of patterns that are control tokens for one model, with their ids.

    A reader sees each such token as one character, its stand-in. So the same letters in several tokens are just text.
    """

    @property
    def stand_ins(self) -> dict[str, str]:
        return {name: chr(_FIRST_STAND_IN + index) for index, (name, _) in enumerate(sorted(self))}

    def split(self, pattern: str) -> list[str]:
        """Text, a token, text and so on."""
        return re.split(f"({either(map(escape, sorted(dict(self), key=len, reverse=True)))})", pattern)

    def to_regex(self, pattern: str, **slots: str) -> str:
        """For text with stand-ins."""
        parts, stand_ins = enumerate(self.split(pattern)), self.stand_ins
        return "".join(stand_ins[part] if index % 2 else to_regex(part, **slots) for index, part in parts)
