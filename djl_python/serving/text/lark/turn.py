"""The whole turn: a free thought, and then an answer of some form, calls, or text with calls in it."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from llguidance import regex_to_lark

from djl_python.serving.text.lark.arguments import ArgumentRules
from djl_python.serving.text.lark.rules import NOTHING, Rules, literal
from protocol.chat.formats.calls import TOOL_FORMATS, CallLayout
from protocol.chat.formats.patterns import GAP, escape, spellings, to_regex
from protocol.chat.formats.thoughts import THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup
from protocol.wire.grammar import Grammar

_ANY_TEXT, _ANY_SPACE = "(?s:.*)", r"\s*"


class TurnRules:
    """Each makes one source. `control_ids` are the tokens that no regex matches, but for those that end an answer."""

    def __init__(self, grammar: Grammar, markup: Markup, control_ids: frozenset[int]) -> None:
        self._grammar, self._control_ids = grammar, control_ids
        self._rules = Rules(markup.tokens)
        self._calls, self._thought = TOOL_FORMATS[grammar.tool_format], THOUGHT_FORMATS.get(grammar.thought_format)

    def answer(self) -> str:
        """A schema, a pattern or a choice."""
        grammar, rules, options = self._grammar, self._rules, []
        if grammar.json_schema is not None:
            options.append(rules.json(json.loads(grammar.json_schema)))
        if grammar.regex is not None:
            if grammar.regex.replace("\\\\", "").endswith("\\"):  # the library would drop it
                raise ValueError("the pattern ends inside an escape")
            options.append(f"/{regex_to_lark(grammar.regex) or '(?:)'}/")
        if grammar.choice:
            options.append(rules.terminal(" | ".join(map(literal, grammar.choice))))
        answer = rules.either(options)
        if (row := self._thought) and row.answer_opening:
            closing = NOTHING if row.has_channels else self._any_of(row.answer_closing)
            answer = f"({answer} | {self._any_of(row.answer_opening)} {answer} {closing})"
        return self._after_thought(answer)

    def calls(self) -> str:
        sections = (
            self._section(layout, lambda head, name: self._rules.spell(head, name=name))
            for layout in self._calls.layouts
        )
        return self._after_thought(self._rules.either(sections))

    def text_with_calls(self) -> str:
        row, stops = self._thought, set[int]()
        openings, channels = (row.opening, (*row.opening, *row.answer_opening) * row.has_channels) if row else ((), ())
        stops.update(token for pattern in openings if (token := self._first_token(pattern)) is not None)
        inside, at_start = self._sections_in_text(stops, False), self._sections_in_text(stops, True)
        text = self._text(stops, *(self._rules.spell(each) for each in channels if self._first_token(each) is not None))
        if inside and self._grammar.allows_several_calls and not self._calls.starts_answer:
            text = f"{text} ({inside} {text})*"
        elif inside:
            text = f"{text} {inside}?"
        return self._after_thought(f"({at_start} | {text})" if at_start else text)

    def calls_in_thought(self) -> str | None:
        """The one way to end an answer without closing its thought."""
        if not (row := self._thought) or row.has_channels:
            return None
        stops = {token for pattern in row.closing if (token := self._first_token(pattern)) is not None}
        if not (calls := self._sections_in_text(stops, False)):
            return None
        opening = NOTHING if self._grammar.is_in_thought else self._opening(row.opening)
        return self._rules.source(rf"{opening} {self._text(stops)} {calls} /\s{{0,8}}/")

    def _after_thought(self, answer: str) -> str:
        if not (row := self._thought):
            return self._rules.source(answer)
        stops: set[int] = set()
        closing = self._rules.either([self._in_text(stops, each, each, _ANY_TEXT) for each in row.closing])
        rest = rf"{self._text(stops)} {closing}" + ("" if self._grammar.allows_text else r" /\n{0,4}/")
        thought = rest if self._grammar.is_in_thought else f"({self._opening(row.opening)} {rest})?"
        return self._rules.source(f"{thought} {answer}")

    def _opening(self, patterns: tuple[str, ...]) -> str:
        rules = self._rules
        return rules.either(
            rules.lazy(f"/{to_regex('~' + each)}/")
            if self._first_token(each) is None
            else f"/{GAP}/ {rules.spell(each)}"
            for each in patterns
        )

    def _sections_in_text(self, stops: set[int], are_at_start: bool) -> str | None:
        form, sections = self._calls, []

        def spell(head: str, name: str) -> str:
            marker = form.marker_of(head)
            if are_at_start != (form.starts_answer and not marker):
                return ""
            return self._in_text(stops, head, marker, _ANY_SPACE if are_at_start else _ANY_TEXT, name=name)

        if self._grammar.calls:
            sections = [section for layout in form.layouts if (section := self._section(layout, spell))]
        return self._rules.either(sections) if sections else None

    def _section(self, layout: CallLayout, spell_first: Callable[[str, str], str]) -> str:
        """One or more calls. `spell_first` takes the pattern before the first arguments and a name, and may decline."""
        rules, grammar = self._rules, self._grammar

        def calls(heads: list[str], spell: Callable[[str, str], str]) -> Iterator[str]:
            for head, (name, arguments) in itertools.product(heads, self._arguments.items()):
                if spelled := spell(head, escape(name)):
                    yield f"{spelled} {arguments}"

        if not (firsts := list(calls(layout.first_heads, spell_first))):
            return ""
        tail, others = self._any_of(spellings(layout.tail)), ""
        if grammar.allows_several_calls:
            later = rules.either(calls(layout.next_heads, lambda head, name: rules.spell(head, name=name)))
            others = f"({later} {tail})*"
        return f"{rules.either(firsts)} {tail} {others} {self._any_of(spellings(layout.closing))}"

    @cached_property
    def _arguments(self) -> dict[str, str]:
        lenient = set(self._grammar.lenient_tools)
        return {
            name: ArgumentRules(self._rules, self._calls.arguments, json.loads(schema), name in lenient).rule()
            for name, schema in self._grammar.calls
        }

    def _in_text(self, stops: set[int], pattern: str, marker: str, lead: str, **slots: str) -> str:
        """A pattern that ends free text: with its `marker`, or else with all its letters. Its token joins `stops`."""
        rules = self._rules
        letters, *rest = rules.tokens.split(pattern)
        is_marked = bool(marker) and letters.startswith(marker)
        if rest and not is_marked and "$" not in letters:
            stops.add(dict(rules.tokens)[rest[0]])
            return rules.spell("".join(rest), **slots)
        trigger = marker if is_marked else letters.rstrip(" \n~")
        return f"{rules.lazy(f'/{lead}{to_regex(trigger, **slots)}/')} {rules.spell(pattern[len(trigger) :], **slots)}"

    def _text(self, stops: set[int], *others: str) -> str:
        """Any text and control tokens but `stops`."""
        runs = itertools.groupby(enumerate(sorted(self._control_ids - stops)), key=lambda pair: pair[1] - pair[0])
        ranges = ",".join(f"{ids[0]}-{ids[-1]}" for ids in ([token for _, token in run] for _, run in runs))
        return self._rules.add(f"({' | '.join(['/(?s:.)+/', *[f'<[{ranges}]>'] * bool(ranges), *others])})*")

    def _any_of(self, patterns: Iterable[str]) -> str:
        return self._rules.either(map(self._rules.spell, patterns))

    def _first_token(self, pattern: str) -> int | None:
        letters, *rest = self._rules.tokens.split(pattern)
        return None if letters else dict(self._rules.tokens)[rest[0]]
