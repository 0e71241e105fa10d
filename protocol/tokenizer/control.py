"""Control tokens: those that give a prompt its structure, and that text must not be able to forge."""

import re
from collections.abc import Iterator, Mapping

# It stands inside the letters of a control token that is meant as text. Templates pass it on, even through `repr`.
BREAK = "\u2bff\U000102a7"

_USUAL_SHAPE = r"<[^<>\[\]]{1,64}>|\[[^<>\[\]]{1,64}\]"


class ControlTokens:
    """As llguidance counts them: added tokens that are special, or that have the form `<…>`."""

    def __init__(self, added: Mapping[str, int], special_ids: frozenset[int]) -> None:
        self.ids = {name: at for name, at in added.items() if at in special_ids or (name[0], name[-1]) == ("<", ">")}
        self._special_ids = special_ids
        # Some vocabularies have thousands, which are found faster by their shape.
        unusual = sorted((name for name in self.ids if not re.fullmatch(_USUAL_SHAPE, name)), key=len, reverse=True)
        self._patterns = re.compile(_USUAL_SHAPE), re.compile("|".join(map(re.escape, unusual)) or "(?!)")

    def find(self, text: str) -> Iterator[tuple[str, int]]:
        names = (name for pattern in self._patterns for name in pattern.findall(text))
        return ((name, self.ids[name]) for name in names if name in self.ids)

    def as_text(self, text: str, structure: str) -> str:
        """Break up the special tokens in `text`, and those that `structure` holds. Others, like `<b>`, are words."""

        def broken(found: re.Match[str]) -> str:
            is_control = (name := found[0]) in self.ids and (self.ids[name] in self._special_ids or name in structure)
            return name[:-1] + BREAK + name[-1] if is_control else name

        for pattern in self._patterns:
            text = pattern.sub(broken, text)
        return text
