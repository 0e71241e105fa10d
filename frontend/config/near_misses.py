"""Unknown keys are legal, since they reach the handler. One that is nearly a known key is more likely a mistake."""

import difflib
import re
from collections.abc import Collection

from protocol.config.properties import OPTION

# Handlers use these in keys of their own, such as `precision`, `patch_size` and `model_dir`. None is a misspelling.
_ORDINARY_WORDS = {
    *("cooling", "decision", "dev", "dir", "division", "enc", "end", "header", "id", "k", "mask", "max", "min"),
    *("model", "node", "num", "p", "pages", "patch", "polling", "precision", "provision", "t", "tasks", "type"),
    *("venv", "vision"),
}
_LETTERS_FOR_TWO_EDITS = 7
_LEAST_LIKENESS = 0.88  # which lets a long key be further off


def find_meant(key: str, known: Collection[str]) -> str | None:
    """The known key that this unknown one misspells, or has in another case or with another prefix."""
    stem, stems = _stem(key), {each: _stem(each) for each in known}
    edits = {each: _count_edits(stem, stems[each]) for each in known if _is_close(stem, stems[each])}
    likely = [each for each in edits if not (edits[each] and _means_another_thing(key, each))]
    return min(likely, key=lambda each: (edits[each], not each.startswith(OPTION), each), default=None)


def _is_close(stem: str, known: str) -> bool:
    if abs(len(stem) - len(known)) > 2 + len(known) // 8 or len(set(stem) ^ set(known)) > 4:
        return False  # which spares nearly every pair the slow measures
    allowed = 2 if len(known) >= _LETTERS_FOR_TWO_EDITS else 1
    return _count_edits(stem, known) <= allowed or difflib.SequenceMatcher(None, stem, known).ratio() >= _LEAST_LIKENESS


def _means_another_thing(key: str, known: str) -> bool:
    """As `max_k` beside `max_n`: the words that set it apart are words in their own right."""
    return (_words(key) - _words(known) or _words(key)) <= _ORDINARY_WORDS


def _count_edits(one: str, other: str) -> int:
    """Letters added, dropped or replaced, and neighbours swapped."""
    rows = [list(range(len(other) + 1))]
    for i, letter in enumerate(one, 1):
        rows.append(row := [i])
        for j, theirs in enumerate(other, 1):
            edits = min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + (letter != theirs))
            is_swap = i > 1 and j > 1 and (letter, one[i - 2]) == (other[j - 2], theirs)
            row.append(min(edits, rows[i - 2][j - 2] + 1) if is_swap else edits)
    return rows[-1][-1]


def _without_prefix(key: str) -> str:
    """It may be misspelt too."""
    prefix, dot, rest = key.partition(".")
    is_option = key.startswith(OPTION) or (dot and len(prefix) < 10 and _count_edits(prefix.lower() + dot, OPTION) <= 2)
    return rest if is_option else key


def _stem(key: str) -> str:
    return re.sub(r"[-_]", "", _without_prefix(key)).lower()


def _words(key: str) -> set[str]:
    return set(re.split(r"[-_.]", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", _without_prefix(key)).lower()))
