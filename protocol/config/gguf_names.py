"""Which of a folder's or a repository's GGUF files make up the model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from protocol.errors import LoadError, shorten

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
# Vision towers, calibration data and drafts are published beside models.
_NO_MODEL = re.compile(r"mmproj|(^|[-_.])imatrix(_\w+)?\.gguf$|^(mtp|eagle3|dflash)-|^\.", re.IGNORECASE)
_PRECISION = re.compile(r"[-_.](b?f16|f32|q\d\w*)(?![^-.])", re.IGNORECASE)
_MOST_LISTED = 40


def list_models(names: Iterable[str]) -> list[str]:
    """Among paths of files. The first part stands for a split model."""
    files = (
        name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(name).name)
    )
    return sorted({parts_of(name)[0] for name in files})


def parts_of(name: str) -> list[str]:
    """All files of the model that this one belongs to."""
    if not (part := _PART.fullmatch(name)) or not int(part["count"]):
        return [name]
    return [
        f"{part['stem']}-{number + 1:05}-of-{part['count']}{part['suffix']}" for number in range(int(part["count"]))
    ]


def choose(models: list[str], tag: str, place: str, example: str) -> list[str]:
    """The parts of the one model that has `tag` as a word of its name. `example` shows how to name one, as `{}`."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![^-./])", re.IGNORECASE)
    matches = [name for name in models if name == tag] or [name for name in models if not tag or word.search(name)]
    if len(matches) == 1:
        return parts_of(matches[0])
    if not models:
        raise LoadError(f"{place} has no GGUF file")
    problem = "several GGUF files" if matches else "no GGUF file"
    listed = "".join(f"\n  {shorten(name, 200)}" for name in (matches or models)[:_MOST_LISTED])
    way_out = example.replace("{}", shorten((matches or models)[0], 200))
    raise LoadError(f"{place} has {problem}{f' for {tag!r}' * bool(tag)}. Name one of these, as in {way_out}:{listed}")


def choose_mmproj(names: Iterable[str]) -> str | None:
    """The vision tower among paths of files, if they are all the same one at different precisions. 16 bits are best."""
    towers = [name for name in names if re.fullmatch(r"(?i)(.*/)?(?!\.)[^/]*mmproj[^/]*\.gguf", name)]
    if len({_PRECISION.sub("", name) for name in towers}) != 1:
        return None
    return min(towers, key=lambda name: ("f16" not in name.lower(), name))
