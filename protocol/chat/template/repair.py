"""Rewrite a conversation so that a template shows all of it.

No repair moves a turn or looks at later ones, where that can be helped: each prompt of a tool loop must begin with the
one before, or the prefix cache is of no use.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from protocol.chat.conversation import THOUGHT_KEYS, Parts, Turn
from protocol.chat.formats.call_writer import write_calls, write_example
from protocol.chat.formats.calls import TOOL_FORMATS
from protocol.chat.template.traits import Traits

Tools = list[dict[str, Any]]


def repair(turns: list[Turn], tools: Tools, traits: Traits, instruction: str = "") -> list[Turn]:
    """`instruction` goes into the system turn. `turns` stay as they are."""
    if tools and traits.tools_go == "to_system_text":
        turns = _add_to_system(turns, _describe(tools, traits))
    if instruction:
        turns = _add_to_system(turns, instruction)
    turns = list(_repair_systems(turns, traits))
    if tools and traits.tools_go == "to_system_key":
        system, *others = _add_to_system(turns, "")
        turns = [system | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}, *others]
    turns = _repair_order(_repair_tool_use(_with_user(turns, bool(tools), traits), traits), traits)
    return with_parts(turns) if traits.takes_parts else turns


def with_parts(turns: list[Turn]) -> list[Turn]:
    return [turn | {"content": _as_parts(turn["content"])} for turn in turns]


def join_contents(first: str | Parts, second: str | Parts, between: str = "\n\n") -> str | Parts:
    if isinstance(first, str) and isinstance(second, str):
        return between.join(filter(None, (first, second)))
    return [part for each in (first, second) if each for part in _as_parts(each)]


def _as_parts(content: str | Parts) -> Parts:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _append(turn: Turn, content: str | Parts) -> Turn:
    return turn | {"content": join_contents(turn["content"], content)}


def _add_to_system(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] == "system":
        return [_append(turns[0], text), *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _describe(tools: Tools, traits: Traits) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_example(TOOL_FORMATS[traits.tool_format])
    return f"These tools are at your disposal:\n{listed}\nTo use one, answer with {example}"


def _repair_systems(turns: list[Turn], traits: Traits) -> Iterator[Turn]:
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = turns[len(leading) :]
    if leading and not (traits.takes_system and traits.takes_several_systems):
        leading = [leading[0] | {"content": "\n\n".join(filter(None, (turn["content"] for turn in leading)))}]
    if leading and not traits.takes_system:
        has_user = bool(rest) and rest[0]["role"] == "user"
        content = join_contents(leading[0]["content"], rest[0]["content"] if has_user else "")
        leading, rest = [], [{"role": "user", "content": content}, *rest[has_user:]]
    yield from leading
    for turn, followers in _with_followers(rest, "" if traits.takes_late_system else "system"):
        text = "\n\n".join(each["content"] for each in followers)
        # A new turn of the user would make the template drop the thoughts of the running loop.
        yield from (
            (turn, {"role": "user", "content": text}) if text and turn["role"] == "assistant" else [_append(turn, text)]
        )


def _with_user(turns: list[Turn], has_tools: bool, traits: Traits) -> list[Turn]:
    """With an empty turn of the user at the start, if the template needs one."""
    start = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    comes_first = (has_tools and traits.lists_tools_with_user) or not traits.takes_assistant_first
    roles = [turn["role"] for turn in turns[start : start + 1 if comes_first else None]]
    if "user" in roles or (traits.takes_no_user and not comes_first):
        return turns
    return [*turns[:start], {"role": "user", "content": ""}, *turns[start:]]


def _with_followers(turns: list[Turn], role: str, leader: str | None = None) -> list[tuple[Turn, list[Turn]]]:
    """Each turn with those of `role` that come right after it. With `leader`, only a turn with that key has any."""
    groups: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn["role"] == role and groups and (not leader or leader in groups[-1][0]):
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return groups


def _repair_tool_use(turns: list[Turn], traits: Traits) -> Iterator[Turn]:
    groups = _with_followers(turns, "tool", "tool_calls")
    loop_start = max((at for at, (turn, _) in enumerate(groups) if _ends_loop(turn)), default=-1)
    for index, (turn, results) in enumerate(groups):
        if "tool_calls" not in turn:
            yield _as_user(turn) if turn["role"] == "tool" and not traits.takes_lone_results else turn
            continue
        show = _show_calls(turn, results, traits, index > loop_start) if traits.arguments_as else ()
        for each in show or (_write_calls(turn, traits), *results):
            yield _as_user(each) if each["role"] == "tool" and not traits.takes_results else each


def _ends_loop(turn: Turn) -> bool:
    return turn["role"] in ("user", "assistant") and "tool_calls" not in turn


def _as_user(result: Turn) -> Turn:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _write_calls(turn: Turn, traits: Traits) -> Turn:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"]]
    content = join_contents(turn["content"], write_calls(TOOL_FORMATS[traits.tool_format], calls), "\n")
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content}


def _show_calls(turn: Turn, results: list[Turn], traits: Traits, is_in_loop: bool) -> Iterator[Turn]:
    """For a template that shows calls itself."""
    calls, thoughts = turn["tool_calls"], {key: turn[key] for key in THOUGHT_KEYS if key in turn}
    if turn["content"] and traits.text_before_calls == "joins_thought" and is_in_loop:
        thought = join_contents(turn.get(THOUGHT_KEYS[0], ""), turn["content"])
        turn = turn | dict.fromkeys(THOUGHT_KEYS, thought) | {"content": ""}
    elif turn["content"] and traits.text_before_calls != "stays":
        yield {"role": "assistant", "content": turn["content"], **thoughts}
        turn = {"role": "assistant", "content": ""}
    if traits.blank_thought and not thoughts:
        turn = turn | dict.fromkeys(THOUGHT_KEYS, traits.blank_thought)

    if not traits.takes_unanswered_calls:
        results = results + [_no_result(call) for call in _unanswered(calls, results)]
    if traits.arguments_as == "string":
        calls = [call | {"function": _with_arguments_as_text(call["function"])} for call in calls]
    if not traits.takes_any_id:
        calls = [call | {"id": _short_id(call["id"])} for call in calls]
        results = [each | {"tool_call_id": _short_id(each["tool_call_id"])} for each in results]
    if traits.takes_several_calls:
        yield from (turn | {"tool_calls": calls}, *results)
        return
    pending = results[::-1]
    for index, call in enumerate(calls):
        yield ({"role": "assistant", "content": ""} if index else turn) | {"tool_calls": [call]}
        if pending and pending[-1]["tool_call_id"] == call["id"]:
            yield pending.pop()
    yield from reversed(pending)


def _unanswered(calls: list[Turn], results: list[Turn]) -> list[Turn]:
    answered = {result["tool_call_id"] for result in results}
    return [call for call in calls if call["id"] not in answered]


def _no_result(call: Turn) -> Turn:
    return {"role": "tool", "content": "(no result)", "tool_call_id": call["id"], "name": call["function"]["name"]}


def _with_arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _short_id(given: str) -> str:
    return given if re.fullmatch("[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _repair_order(turns: Iterator[Turn], traits: Traits) -> list[Turn]:
    ordered: list[Turn] = []
    joined: list[list[str | Parts]] = []  # for each turn. Joining as they come would take quadratic time.
    for turn in turns:
        before, role = ordered[-1] if ordered else {"role": "system"}, turn["role"]
        if role == "assistant" and not (turn["content"] or "tool_calls" in turn or traits.takes_empty_answer):
            continue
        is_repeat = role == before["role"] in ("user", "assistant") and "tool_calls" not in before
        is_apart = role == "assistant" and "tool_calls" in turn and traits.text_before_calls != "stays"
        if is_repeat and not (traits.takes_repeats or is_apart):
            ordered[-1] = before | turn
        elif (before["role"], role) != ("tool", "user") or traits.takes_user_after_result:
            ordered.append(turn)
            joined.append([])
        joined[-1].append(turn["content"])
    return [turn | {"content": _join_all(contents)} for turn, contents in zip(ordered, joined, strict=True)]


def _join_all(contents: list[str | Parts]) -> str | Parts:
    texts = [each for each in contents if isinstance(each, str)]
    if len(texts) == len(contents):
        return "\n\n".join(filter(None, texts))
    return [part for each in contents if each for part in _as_parts(each)]
