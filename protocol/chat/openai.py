"""Answer events in the shapes of OpenAI's chat, which TGI's and LMI's chats have too."""

from collections.abc import Iterable
from typing import Any

from protocol.chat.answer import AnswerEvent, Block, Delta, End, Open, Start

Json = dict[str, Any]


def render_choice(events: list[AnswerEvent], is_streamed: bool, thought_fields: tuple[str, ...] = ()) -> Json:
    """A choice's `delta`, or its `message` if the events are all of an answer, and why it ended."""
    said: Json = {}
    calls: dict[Block, Json] = {}
    texts: dict[str, list[str]] = {}
    reason = None
    for event in events:
        match event:
            case Delta(Block("text"), text):
                texts.setdefault("content", []).append(text)
            case Delta(Block("thought"), text):
                texts.setdefault("thought", []).append(text)
            case Delta(call, text):
                calls.setdefault(call, {"function": {"arguments": ""}})["function"]["arguments"] += text
            case Open(Block("call") as call):
                calls[call] = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
            case Start():
                said["role"] = "assistant"
            case End():
                reason = event.reason
    for kind, pieces in texts.items():
        said |= dict.fromkeys(thought_fields if kind == "thought" else [kind], "".join(pieces))
    if not is_streamed:
        said.setdefault("content", None if calls else "")
    if calls:
        said["tool_calls"] = [{"index": call.number} | each if is_streamed else each for call, each in calls.items()]
    return {"delta" if is_streamed else "message": said, "finish_reason": reason}


def openai_reason(reason: str | None) -> str | None:
    return reason if reason in (None, "length", "tool_calls") else "stop"


def render_logprob(text: str, logprob: float | None, top: Iterable[tuple[str, float | None]] | None = None) -> Json:
    entry = {"token": text, "logprob": logprob, "bytes": list(text.encode())}
    return entry if top is None else entry | {"top_logprobs": [render_logprob(*each) for each in top]}


def render_usage(prompt_tokens: int, generated: int, cached: int | None = None, thought: int | None = None) -> Json:
    usage: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
    }
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    if thought is not None:
        usage["completion_tokens_details"] = {"reasoning_tokens": thought}
    return usage
