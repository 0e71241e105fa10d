"""Put a conversation's turns in the one form that repairs start from, whichever way its client wrote them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from protocol.chat.conversation import Conversation, Parts, Turn
from protocol.config.media import ImageSource

_NOT_SHOWN = "(an image, which this model cannot see)"


def arrange(conversation: Conversation, takes_images: bool, as_text: Callable[[str], str]) -> list[Turn]:
    """Every call has an id. Results stand right after their calls and in their order, name them, and hold only text.

    Tools read files and pages, which may hold the letters of control tokens. `as_text` keeps those from counting.
    """
    turns: list[Turn] = []
    given = [message.as_turn(f"{conversation.field}.{index}") for index, message in enumerate(conversation.messages)]
    for are_results, run in groupby(_results_first(given), key=lambda turn: turn["role"] == "tool"):
        if not are_results:
            turns += (_with_ids(turn, len(turns), as_text) for turn in run)
            continue
        images: Parts = []
        for result in _pair(turns[-1].get("tool_calls", []) if turns else [], list(run)):
            parts = result["content"] if isinstance(result["content"], list) else [{"text": result["content"]}]
            images += (part for part in parts if "url" in part and takes_images)
            texts = (part.get("text", "" if takes_images else _NOT_SHOWN) for part in parts)
            turns.append(result | {"content": as_text("\n".join(filter(None, texts)))})
        turns += [{"role": "user", "content": images}] * bool(images)
    return turns


def take_images(turns: list[Turn]) -> tuple[list[Turn], list[ImageSource]]:
    """A template sees only where they stand."""
    images = []

    def take(part: dict[str, str]) -> dict[str, str]:
        if "url" not in part:
            return part
        images.append(ImageSource(part["field"], part["url"]))
        return {"type": "image"}

    bare = [
        turn | {"content": list(map(take, turn["content"]))} if isinstance(turn["content"], list) else turn
        for turn in turns
    ]
    return bare, images


def _results_first(turns: list[Turn]) -> Iterator[Turn]:
    """Some agents put a reminder between a call and its result."""
    waiting: list[Turn] = []
    follows_call = False
    for turn in turns:
        if turn["role"] == "system" and follows_call:
            waiting.append(turn)
            continue
        if turn["role"] != "tool":
            yield from waiting
            waiting, follows_call = [], "tool_calls" in turn
        yield turn
    yield from waiting


def _with_ids(turn: Turn, place: int, as_text: Callable[[str], str]) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = [
        call | {"id": call.get("id") or f"{place:05}{index:04}", "function": _map_strings(call["function"], as_text)}
        for index, call in enumerate(turn["tool_calls"])
    ]
    return turn | {"tool_calls": calls}


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    match value:
        case dict():
            return {key: _map_strings(each, change) for key, each in value.items()}
        case list():
            return [_map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _pair(calls: list[Turn], results: list[Turn]) -> Iterator[Turn]:
    """By id, then by name, then by order. Many templates show no ids, so that only the order tells the model."""
    paired: dict[int, Turn] = {}
    ways: list[tuple[Callable[[Turn], Any], str]] = [
        (lambda call: call["id"], "tool_call_id"),
        (lambda call: call["function"]["name"], "name"),
        (lambda call: None, ""),
    ]
    for key_of, key in ways:
        free: dict[Any, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            if index not in paired:
                free[key_of(call)].append(index)
        unpaired = []
        for result in results:
            if places := free.get(result.get(key) if key else None):
                paired[places.popleft()] = result
            else:
                unpaired.append(result)
        results = unpaired
    for index, result in sorted(paired.items()):
        yield result | {"tool_call_id": calls[index]["id"], "name": calls[index]["function"]["name"]}
    yield from ({"tool_call_id": ""} | result for result in results)
