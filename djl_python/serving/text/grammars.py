"""Structured output through llguidance: from a request's grammar to the engine's constraint."""

import functools
import json
import re
import threading
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from protocol.errors import InvalidRequest, shorten
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.grammar import Grammar

_SMALL_CHARACTERS = 2**13
_CACHED_SMALL, _CACHED_LARGE = 64, 4
_MOST_BRANCHES = 50_000  # at one place in a schema; the library's limit on a step's items is the same
_LISTING = re.compile(r"^((at )?\d+\(\d+\): | *\d* \|.*| *\^+$)|<non-verbose/>", re.MULTILINE)
# With free whitespace a model can pad its JSON for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    def __init__(self, backend: LLMatcher, mask: bytes = b"") -> None:
        self._backend = backend
        self._mask = mask  # once it is known. Copies share it, so many answers pay for their first one once.

    @property
    def is_complete(self) -> bool:
        return self._backend.is_stopped()

    @property
    def error(self) -> str:
        """Without the library's listing of our own wrapping."""
        return shorten(" ".join(_LISTING.sub("", self._backend.get_error()).split()), 400)

    def allowed(self) -> bytes:
        self._mask = self._mask or self._backend.compute_bitmask()
        # After an error the library allows EOS, which would look like success.
        return bytes(len(self._mask)) if self._backend.is_error() else self._mask

    def advance(self, token: int) -> None:
        self._backend.consume_token(token)
        self._mask = b""

    def copy(self) -> "Matcher":
        return Matcher(self._backend.deep_copy(), self._mask)


class Grammars:
    """Safe to use from any thread. The library compiles without the GIL, and bounds its own work."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._arguments = tokenizer, vocab_size, sorted(eos_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._small, self._large = (functools.lru_cache(size)(self._compile) for size in (_CACHED_SMALL, _CACHED_LARGE))

    def compile(self, grammar: Grammar, sequences: int) -> Matcher:
        """The result is shared, so sequences take copies."""
        return (self._small if grammar.size <= _SMALL_CHARACTERS else self._large)(grammar.checked(sequences))

    def _compile(self, grammar: Grammar) -> Matcher:
        try:
            limits = LLParserLimits(max_items_in_row=_MOST_BRANCHES, verbose_errors=False)
            matcher = Matcher(LLMatcher(self._load_vocabulary(), _to_lark(grammar), log_level=0, limits=limits))
            matcher.allowed()  # some faults show only now
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(grammar.field, f"cannot be compiled: {shorten(str(error), 400)}") from None
        if matcher.error:
            raise InvalidRequest(grammar.field, f"cannot be compiled: {matcher.error}")
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        """On first use, since it would delay every start."""
        with self._lock:
            tokenizer, vocab_size, eos_ids = self._arguments
            if not eos_ids:
                raise ValueError("the model has no EOS token to end the answer with")
            size = max(vocab_size, tokenizer.vocab_size)  # a tokenizer may add tokens that the model lacks
            self._vocabulary = self._vocabulary or LLTokenizer(tokenizer.definition.decode(), size, eos_ids)
            return self._vocabulary


def _to_lark(grammar: Grammar) -> str:
    """Each schema is a rule of its own, so its `$ref`s mean what they did."""
    rules: dict[str, str] = {}
    if grammar.json_schema is not None:
        rules["value"] = _json_rule(grammar.json_schema)
    if grammar.regex is not None:
        if grammar.regex.replace("\\\\", "").endswith("\\"):  # the library would drop it
            raise ValueError("the pattern ends inside an escape")
        rules["pattern"] = f"/{regex_to_lark(grammar.regex) or '(?:)'}/"
    if grammar.choice:
        # A name in capitals makes one lexeme of them all. As a rule, each would be an item for the parser.
        rules["CHOICE"] = " | ".join(map(_literal, grammar.choice))
    if grammar.calls:
        rules["calls"] = '"[" call (", " call)* "]"' if grammar.allows_several_calls else '"[" call "]"'
    rules = {"start": " | ".join(rules)} | rules
    if grammar.calls:
        heads = [_literal(f'{{"name": {_literal(name)}, "arguments": ') for name, _ in grammar.calls]
        rules["call"] = " | ".join(f'{head} arguments_{index} "}}"' for index, head in enumerate(heads))
        rules |= {f"arguments_{index}": _json_rule(schema) for index, (_, schema) in enumerate(grammar.calls)}
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _json_rule(text: str) -> str:
    schema: Any = json.loads(text)
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
