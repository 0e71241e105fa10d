"""Structured output through llguidance: from a request's grammar to the engine's constraint."""

import contextlib
import functools
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from djl_python.serving.text.lark.turn import TurnRules
from djl_python.serving.text.matcher import Matcher, ThoughtBudget
from protocol.chat.formats.turn_reader import Markup
from protocol.errors import InvalidRequest, shorten
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.grammar import ANY_OBJECT, Grammar

_SMALL_CHARACTERS = 2**13
_CACHED_SMALL, _CACHED_LARGE = 64, 8
_MOST_BRANCHES = 50_000  # at one place in a schema; the library's limit on a step's items is the same


class Grammars:
    """Safe to use from any thread. The library compiles without the GIL, and bounds its own work."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, sorted(eos_ids)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._small, self._large = (functools.lru_cache(size)(self._compile) for size in (_CACHED_SMALL, _CACHED_LARGE))

    def compile(self, grammar: Grammar, sequences: int) -> Matcher:
        """The result may be shared, so sequences take copies."""
        cached = self._small if grammar.size <= _SMALL_CHARACTERS else self._large
        matcher = cached(grammar.checked(sequences).model_copy(update={"thought_budget": -1}))
        if grammar.thought_budget >= 0 and grammar.thought_format:
            matcher = matcher.copy()
            matcher.budget = ThoughtBudget(grammar.thought_budget, self._markup(grammar), self._tokenizer)
        return matcher

    def _compile(self, grammar: Grammar) -> Matcher:
        """Agents' tools come from anywhere. One that is not strict and cannot be enforced takes any object."""
        if grammar.lenient_tools:
            with contextlib.suppress(InvalidRequest):
                return self._build(grammar)
            with contextlib.suppress(InvalidRequest):
                return self._build(_loosen(grammar, set(grammar.lenient_tools) - self._sound_tools(grammar)))
        return self._build(_loosen(grammar, set(grammar.lenient_tools)))

    def _sound_tools(self, grammar: Grammar) -> set[str]:
        sound = set()
        for name, schema in grammar.calls:
            alone = Grammar(
                field="tools", calls=((name, schema),), tool_format=grammar.tool_format, lenient_tools=(name,)
            )
            with contextlib.suppress(InvalidRequest):
                self._build(alone)
                sound.add(name)
        return sound

    def _build(self, grammar: Grammar) -> Matcher:
        control_ids = frozenset(self._tokenizer.control.ids.values()).difference(self._eos_ids)
        rules = functools.partial(TurnRules, grammar, self._markup(grammar), control_ids)
        has_answer = grammar.json_schema is not None or grammar.regex is not None or grammar.choice
        try:
            sources = [rules().answer()] if has_answer else []
            if grammar.allows_text or grammar.calls:
                sources.append(rules().text_with_calls() if grammar.allows_text else rules().calls())
            shortcut = rules().calls_in_thought()
            branches = list(map(self._load, sources))
            matcher = Matcher(branches, self._load(shortcut) if shortcut else None, self._eos_ids, grammar.allows_text)
            matcher.allowed()  # some faults show only now
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(grammar.field, f"cannot be compiled: {shorten(str(error), 400)}") from None
        if matcher.error:
            raise InvalidRequest(grammar.field, f"cannot be compiled: {matcher.error}")
        return matcher

    def _markup(self, grammar: Grammar) -> Markup:
        markup = Markup(grammar.tool_format, grammar.thought_format, grammar.is_in_thought)
        return markup.with_tokens(self._tokenizer.control)

    def _load(self, source: str) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=_MOST_BRANCHES, verbose_errors=False)
        return LLMatcher(self._load_vocabulary(), source, log_level=0, limits=limits)

    def _load_vocabulary(self) -> LLTokenizer:
        """On first use, since it would delay every start."""
        with self._lock:
            if not self._eos_ids:
                raise ValueError("the model has no EOS token to end the answer with")
            size = max(self._vocab_size, self._tokenizer.vocab_size)  # a tokenizer may add tokens that the model lacks
            self._vocabulary = self._vocabulary or LLTokenizer(self._tokenizer.definition.decode(), size, self._eos_ids)
            return self._vocabulary


def _loosen(grammar: Grammar, names: set[str]) -> Grammar:
    calls = tuple((name, ANY_OBJECT if name in names else schema) for name, schema in grammar.calls)
    return grammar.model_copy(update={"calls": calls})
