"""Fill in the middle: the prompt that asks a code model for what belongs between two texts."""

from collections.abc import Sequence
from typing import NamedTuple

from protocol.errors import InvalidRequest
from protocol.tokenizer.tokenizer import Tokenizer


class InfillTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first and the answer goes on from the prefix


# A model has the first row whose tokens are in its vocabulary.
_FAMILIES = (
    InfillTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    InfillTokens("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    InfillTokens("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    InfillTokens("▁<PRE>", "▁<SUF>", "▁<MID>"),
    InfillTokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    InfillTokens("[PREFIX]", "[SUFFIX]", None),
)
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"
_ENDINGS = "<|fim_pad|>", "<fim_pad>", _REPOSITORY, _FILE, "<|endoftext|>", "<EOT>", "▁<EOT>"


class Infill(NamedTuple):
    prefix: str
    suffix: str
    begun: str = ""  # the start of the middle
    files: Sequence[tuple[str, str]] = ()  # for context: each one's name and text

    @property
    def characters(self) -> int:
        return sum(len(text) for texts in (self[:3], *self.files) for text in texts) + len(self.files)


def find_infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    return next((row for row in _FAMILIES if None not in map(tokenizer.id_of, filter(None, row))), None)


def encode_infill(field: str, infill: Infill, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The prompt, and the tokens that end its answer."""
    if not (row := find_infill_tokens(tokenizer)):
        raise InvalidRequest(field, "this model has no tokens for filling in the middle")
    structure = "".join(filter(None, (*row, *_ENDINGS)))

    def part(marker: str, text: str) -> list[int]:
        token = tokenizer.id_of(marker)
        return [
            *([] if token is None else [token]),
            *tokenizer.encode_continuation(tokenizer.control.as_text(text, structure)),
        ]

    ids = tokenizer.encode("")
    if infill.files and None not in map(tokenizer.id_of, (_REPOSITORY, _FILE)):
        ids += part(_REPOSITORY, "project\n")
        ids += (token for name, text in (*infill.files, ("current", "")) for token in part(_FILE, f"{name}\n{text}"))
    else:
        ids += part("", "".join(f"{text}\n\n" for _, text in infill.files))
    if row.middle:
        ids += part(row.prefix, infill.prefix) + part(row.suffix, infill.suffix) + part(row.middle, infill.begun)
    else:
        ids += part(row.suffix, infill.suffix) + part(row.prefix, infill.prefix + infill.begun)
    return ids, [token for token in map(tokenizer.id_of, _ENDINGS) if token is not None]
