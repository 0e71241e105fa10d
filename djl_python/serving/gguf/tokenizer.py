"""The tokenizer that a GGUF file's vocabulary came from, as a `tokenizer.json`. Raises ValueError."""

from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from djl_python.engine.weights.gguf.header import Strings
from protocol.errors import shorten

_SPACE = "▁"
_LONGEST_MERGED = 256  # characters. Finding a token's halves takes time by the square of that.
_MOST_MERGES = 2**20
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADER, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Those at which llama.cpp stops, whatever the file's keys say.
_END_TOKENS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"}
_END_TOKENS |= {"<turn|>", "<|tool_response>", "<eos>", "<|endoftext|>", "<|end_of_text|>"}


def _by_letters(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEADER}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEADER}{_UPPER}*{_LOWER}+{ending}|{_LEADER}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class Splitting(NamedTuple):
    """What the file leaves to the name in `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # from the vocabulary, without merging
    composes: bool = False  # Unicode's NFC
    adds_bos: bool = False


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}"
)
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 granite-docling": Splitting((_GPT2,)),
        "olmo mpt": Splitting((_GPT2,), composes=True),
        "smollm refact starcoder": Splitting((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 lfm2": Splitting((_by_letters(_DIGITS),), True, adds_bos=True),
        "smaug-bpe glm4 chatglm-bpe": Splitting((_by_letters(_DIGITS),), True),
        "dbrx": Splitting((_by_letters(_DIGITS),)),
        "qwen2 deepseek-r1-qwen": Splitting((_by_letters(_DIGIT),), composes=True),
        "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),), composes=True),
        "gpt-4o": Splitting((_by_case(_DIGITS, f"{_CONTRACTION}?"),), True),
        "tekken pixtral": Splitting((_by_case(_DIGIT),), True, adds_bos=True),
        "deepseek-v3": Splitting((_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)),
        "bloom": Splitting((" ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+",)),
    }.items()
    for name in names.split()
}


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)


class Vocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self.tokens = self._get("tokens", Strings).read()
        self._types: list[int] = self._numbers("token_type", TokenType.NORMAL)

    def special_tokens(self) -> dict[str, str]:
        """As `tokenizer_config.json` names them."""
        ids = {
            ours: self._id(theirs)
            for ours, theirs in (("bos",) * 2, ("eos",) * 2, ("unk", "unknown"), ("pad", "padding"))
        }
        return {f"{name}_token": self.tokens[token] for name, token in ids.items() if token is not None}

    def end_ids(self) -> list[int]:
        # In gpt-oss, <|end|> closes a message, and the answer goes on.
        spelled = _END_TOKENS - ({"<|end|>"} if "<|return|>" in self.tokens else set())
        found = (
            index
            for index, token in enumerate(self.tokens)
            if token in spelled and self._types[index] != TokenType.NORMAL
        )
        return [token for token in dict.fromkeys((*map(self._id, ("eos", "eot", "eom")), *found)) if token is not None]

    def definition(self) -> str:
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._sentencepiece}
        if (model := self._get("model", str)) not in builders:
            raise ValueError(f"tokenizer.ggml.model is {shorten(model)!r}, and not one of {', '.join(builders)}")
        try:
            tokenizer, adds_bos = builders[model]()
        except ValueError:
            raise
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise ValueError(shorten(str(error), 200)) from None
        # Phi-3's turn markers swallow the line break after them.
        strips = model == "llama" and self._metadata.get("general.architecture") == "phi3"
        added = [
            AddedToken(
                token,
                special=kind != TokenType.ADDED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self.tokens, self._types, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)
        ]
        tokenizer.add_tokens(added)
        if self._get("add_bos_token", bool, adds_bos) and (bos := self._id("bos")) is not None:
            start = {"id": "start", "ids": [bos], "tokens": [self.tokens[bos]]}
            tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [start])
        return str(tokenizer.to_str())

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if not (splitting := _SPLITTINGS.get(name := self._get("pre", str))):
            raise ValueError(f"its way to split text, tokenizer.ggml.pre={shorten(name)!r}, is not known")
        if name == "refact" and self._metadata.get("general.architecture") in ("granite", "granitemoe"):
            splitting = _SPLITTINGS["gpt-2"]  # Granite 3 gets that name, but does not set digits apart
        tokenizer = Tokenizer(
            models.BPE(ids := self._ids(), self._merges(ids), ignore_merges=splitting.takes_whole_words)
        )
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        tokenizer.normalizer, tokenizer.decoder = (
            normalizers.NFC() if splitting.composes else None,
            decoders.ByteLevel(),
        )
        return tokenizer, splitting.adds_bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        ids, has_scores = self._ids(), self._get("model", str) == "llama"
        unknown = next(
            (token for token, kind in zip(self.tokens, self._types, strict=True) if kind == TokenType.UNKNOWN), None
        )
        merges = self._merges_by_score(ids) if has_scores else self._merges(ids)
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        prefixes = self._get("add_space_prefix", bool, has_scores)
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * prefixes + [normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefixes)
        return tokenizer, True

    def _ids(self) -> dict[str, int]:
        """Without the padding that follows the last token."""
        end = max((index + 1 for index, kind in enumerate(self._types) if kind != TokenType.UNUSED), default=0)
        return {self.tokens[index]: index for index in reversed(range(end))}

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = []
        for merge in self._get("merges", Strings).read():
            left, right = merge[: (space := merge.find(" ", 1))], merge[space + 1 :]
            if not (space > 0 and left in ids and right in ids and left + right in ids):
                raise ValueError(f"the merge {shorten(merge)!r} does not fit its tokens")
            merges.append((left, right))
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token with the best score."""
        scores = self._numbers("scores", 0)
        normal = [
            token
            for token, index in ids.items()
            if self._types[index] == TokenType.NORMAL and len(token) <= _LONGEST_MERGED
        ]
        merges = (
            (token[:cut], token[cut:])
            for token in sorted(normal, key=lambda token: (-scores[ids[token]], ids[token]))
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        )
        if len(listed := list(islice(merges, _MOST_MERGES + 1))) > _MOST_MERGES:
            raise ValueError(f"its tokens make more than {_MOST_MERGES} merges")
        return listed

    def _id(self, name: str) -> int | None:
        token: int = self._get(f"{name}_token_id", int, -1)
        return token if 0 <= token < len(self.tokens) else None

    def _numbers(self, key: str, default: int) -> Any:
        if len(numbers := self._get(key, np.ndarray, np.full(len(self.tokens), default))) != len(self.tokens):
            raise ValueError(f"tokenizer.ggml.{key} has {len(numbers)} entries for {len(self.tokens)} tokens")
        return numbers.tolist()

    def _get(self, key: str, kind: type, default: object = None) -> Any:
        if type(value := self._metadata.get(f"tokenizer.ggml.{key}", default)) is not kind:
            raise ValueError(f"tokenizer.ggml.{key} is {'missing' if value is None else 'of the wrong type'}")
        return value
