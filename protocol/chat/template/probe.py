"""Learn a template's traits by rendering made-up conversations, and looking for their words in the prompts."""

import json
import operator
import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

from protocol.chat.conversation import THOUGHT_KEYS, Turn
from protocol.chat.formats.calls import TOOL_FORMAT_NAMES, TOOL_FORMATS
from protocol.chat.formats.thoughts import THOUGHT_FORMAT_NAMES, THOUGHT_FORMATS
from protocol.chat.formats.turn_reader import Markup, TurnReader
from protocol.chat.template.repair import with_parts
from protocol.chat.template.sandbox import compile_template
from protocol.chat.template.traits import Traits
from protocol.chat.thinking import EFFORTS, SWITCHES, Effort
from protocol.config.settings import is_off
from protocol.wire.model_info import ModelInfo

_ARGUMENTS = {"city": "Oslo", "days": 3}
_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its"}, "days": {"type": "integer", "description": "All"}},
    "required": ["city"],
}
_TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "<purpose>", "parameters": _SCHEMA}}]
_USUAL_EFFORTS: tuple[Effort, ...] = "low", "medium", "high"


def _turn(role: str, content: str, **more: Any) -> Turn:
    return {"role": role, "content": content, **more}


_SYSTEM, _REMINDER = _turn("system", "Rules."), _turn("system", "Reminder.")
_USER, _FOLLOW_UP = _turn("user", "Question."), _turn("user", "Follow-up.")
_ANSWER, _MORE = _turn("assistant", "Reply."), _turn("assistant", "Addition.")


def traits_of(model: ModelInfo) -> Traits:
    template, settings = model.chat_template, model.chat_settings
    tool_format = TOOL_FORMAT_NAMES.get((settings.tool_call_parser or "").lower())
    traits = _probe(template.source or "", tuple(template.special_tokens.items()), template.takes_parts, tool_format)
    if is_off(settings.enable_reasoning) or is_off(settings.reasoning_parser):
        return traits._replace(thought_format="")
    named = THOUGHT_FORMAT_NAMES.get((settings.reasoning_parser or "").lower())
    return traits._replace(thought_format=named) if named else traits


@lru_cache(maxsize=128)
def _probe(source: str, tokens: tuple[tuple[str, str], ...], takes_parts: bool, tool_format: str | None) -> Traits:
    probe = _Probe(source, dict(tokens), takes_parts)
    signed = (name for name, row in THOUGHT_FORMATS.items() if any(sign in source for sign in row.signs))
    traits = Traits(
        thought_format=next(signed, ""),
        efforts=probe.efforts(),
        takes_parts=probe.takes_parts,
        takes_system=probe.shows(_SYSTEM, _USER),
        takes_several_systems=probe.shows(_SYSTEM, _REMINDER, _USER),
        takes_late_system=probe.shows(_USER, _REMINDER) and probe.shows(_USER, _REMINDER, _ANSWER, _FOLLOW_UP),
        takes_repeats=probe.shows(_USER, _FOLLOW_UP) and probe.shows(_USER, _ANSWER, _MORE, _FOLLOW_UP),
        takes_assistant_first=probe.shows(_ANSWER, _USER),
        takes_no_user=bool(probe.render(_SYSTEM)),
        takes_empty_answer=probe.shows(_USER, _turn("assistant", ""), _FOLLOW_UP),
    )
    return probe.add_tools(traits, tool_format)


class _Probe:
    def __init__(self, source: str, tokens: dict[str, str], takes_parts: bool) -> None:
        self._source, self.takes_parts = source, takes_parts
        self._variables: dict[str, Any] = {**tokens, "add_generation_prompt": True, "tools": None}
        self._arguments: object = _ARGUMENTS
        if not self.shows(_USER):
            self.takes_parts = True
            self.takes_parts = takes_parts or self.shows(_USER)

    def render(self, *turns: Turn, **variables: Any) -> str:
        """Empty if the template raises."""
        try:
            messages = with_parts(list(turns)) if self.takes_parts else list(turns)
            return compile_template(self._source).render(self._variables | variables, messages=messages)
        except Exception:
            return ""

    def shows(self, *turns: Turn) -> bool:
        """Whether all that they say is in the prompt, in their order."""
        said = [text for turn in turns for text in (turn["content"], *["Oslo"] * len(turn.get("tool_calls", ())))]
        return bool(re.search(".*?".join(map(re.escape, filter(None, said))), self.render(*turns), re.DOTALL))

    def efforts(self) -> tuple[Effort, ...]:
        if "reasoning_effort" not in self._source:
            return ()
        if not self.render(_USER, reasoning_effort="nonsense"):
            return tuple(each for each in EFFORTS if self.render(_USER, reasoning_effort=each))
        # It takes any word, so only its text can tell which the model knows.
        named = tuple(each for each in EFFORTS if re.search(f"['\"]{each}['\"]", self._source))
        return named if len(named) > 1 else _USUAL_EFFORTS

    def add_tools(self, traits: Traits, chosen: str | None) -> Traits:
        if "<purpose>" in self.render(_USER, tools=_TOOLS, xml_tools=_TOOLS):
            traits = traits._replace(tools_go="to_variable")
        elif "<purpose>" in self.render(_SYSTEM | {"tools": json.dumps(_TOOLS)}, _USER):
            traits = traits._replace(tools_go="to_system_key")
        lists_tools = traits.tools_go != "to_system_text"
        self._variables["tools"] = _TOOLS

        for arguments_as in ("object", "string"):
            self._arguments = _ARGUMENTS if arguments_as == "object" else json.dumps(_ARGUMENTS)
            if found := self._read_back():
                return self._add_calls(traits._replace(tool_format=chosen or found, arguments_as=arguments_as))
        self._arguments = _ARGUMENTS
        signed = (name for name, row in TOOL_FORMATS.items() if any(sign in self._source for sign in row.signs))
        found = chosen or (next(signed, None) if lists_tools or "tool_calls" in self._source else None)
        if self.shows(_USER, *self._loop()):  # in a way that no row reads
            if chosen:
                return self._add_calls(traits._replace(tool_format=chosen, arguments_as="object"))
            return traits._replace(tools_go="to_system_text")
        if not found:  # the model must be told how to call, which the template would not do
            return traits._replace(tools_go="to_system_text")
        takes_results = self.shows(_USER, _ANSWER, result := self._loop()[1]) and (lists_tools or not chosen)
        return traits._replace(
            tool_format=found,
            takes_results=takes_results,
            takes_lone_results=takes_results and self.shows(_USER, result),
            takes_user_after_result=self.shows(_USER, _ANSWER, result, _FOLLOW_UP),
        )

    def _add_calls(self, traits: Traits) -> Traits:
        (calling, result), thought = self._loop(), dict.fromkeys(THOUGHT_KEYS, "Musing.")
        if not self.shows(_USER, *[calling | thought | {"content": "Preamble."}, result] * 2):
            shows_thought = "Musing." in self.render(_USER, calling | thought, result, calling, result)
            traits = traits._replace(text_before_calls="joins_thought" if shows_thought else "gets_own_turn")
        if traits.tools_go == "to_variable":
            is_apart = "<purpose>" in self.render(_ANSWER) and self.shows(calling, result)
            traits = traits._replace(lists_tools_with_user=not is_apart)

        def extends_prompt(blank: str) -> bool:
            off, turn = dict.fromkeys(SWITCHES, False), calling | dict.fromkeys(THOUGHT_KEYS, blank)
            return self.render(_USER, turn, result, **off).startswith(self.render(_USER, **off))

        return traits._replace(
            takes_several_calls=self.shows(_USER, *self._loop(count=2)),
            takes_any_id=self.shows(_USER, *self._loop("call_")),
            takes_unanswered_calls=self.shows(_USER, calling, _FOLLOW_UP),
            blank_thought="\n" if not extends_prompt("") and extends_prompt("\n") else "",
            takes_results=self.shows(_USER, calling, result),
            takes_lone_results=self.shows(_USER, result) and self.shows(_USER, _ANSWER, result),
            takes_user_after_result=self.shows(_USER, calling, result, _FOLLOW_UP),
            takes_late_system=traits.takes_late_system and self.shows(_USER, calling, result, _REMINDER),
        )

    def _loop(self, id_prefix: str = "abcdefgh", count: int = 1) -> list[Turn]:
        """A turn with calls, and their results."""
        ids, function = (
            [f"{id_prefix}{index}" for index in range(count)],
            {"name": "forecast", "arguments": self._arguments},
        )
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = (_turn("tool", "Sleet.", tool_call_id=each, name="forecast") for each in ids)
        return [_turn("assistant", "", tool_calls=calls), *results]

    def _read_back(self) -> str | None:
        """The first format that finds the call in the prompt."""
        prompt = self.render(_USER, *self._loop()).partition("Sleet.")[0]
        shared = sum(takewhile(bool, map(operator.eq, prompt, self.render(_USER))))
        for name in TOOL_FORMATS:
            for answer in (prompt.rpartition(_USER["content"])[2], prompt[shared:]):
                pieces = TurnReader(Markup(name), {"forecast": _SCHEMA}).push(answer, has_ended=True)
                said = [text.replace(" ", "") for kind, text in pieces if kind in ("arguments", "whole")]
                if said == [json.dumps(_ARGUMENTS).replace(" ", ""), ""]:
                    return name
        return None
