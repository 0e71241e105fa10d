"""From the items of a request, and of the responses before it, to one conversation."""

from collections.abc import Iterable
from typing import Any

from frontend.api.answering import Json, unseal
from frontend.api.responses.schema import ResponseRequest
from frontend.api.responses.tools import ToolBox, flat_name, note_dropped
from protocol.chat.conversation import Conversation
from protocol.config.media import ImageSource
from protocol.errors import InvalidRequest, shorten

_NEEDS = {
    "message": "a role of user, assistant, system or developer, and a content",
    "function_call": "a call_id, a name and arguments",
    "custom_tool_call": "a call_id, a name and an input",
    "function_call_output": "a call_id and an output",
    "custom_tool_call_output": "a call_id and an output",
    "additional_tools": "a list of tools",
}


def to_conversation(body: ResponseRequest, items: Iterable[tuple[str, Json]], tools: ToolBox) -> Conversation:
    """Each item comes with its field. `tools` gets those that the request and the items offer."""
    tools.add("tools", body.tools)
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []

    def assistant() -> Json:
        """A thought, texts and calls that stand together are one turn."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "thinking": [], "tool_calls": []})
        return messages[-1]

    for field, item in items:
        match kind := item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                assistant()["content"] += _read_content(f"{field}.content", content)
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _read_content(f"{field}.content", content)})
            case "reasoning", _:
                assistant()["thinking"].append(_read_thought(item))
            case "function_call", {"call_id": str(), "name": str(), "arguments": arguments}:
                assistant()["tool_calls"].append(_read_call(item, arguments))
            case "custom_tool_call", {"call_id": str(), "name": str(), "input": str(text)}:
                assistant()["tool_calls"].append(_read_call(item, {"input": text}))
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
                content = _read_content(f"{field}.output", output, is_result=True)
                messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case "additional_tools", {"tools": list(more)}:
                tools.add(f"{field}.tools", more)
            case _ if isinstance(kind, str) and kind not in _NEEDS:
                note_dropped(shorten(kind, 40))
            case _:
                raise InvalidRequest(field, f"needs {_NEEDS.get(str(kind), 'a type that is a string')}")

    if not messages:
        raise InvalidRequest("input", "must not be empty")
    for message in messages:
        message["thinking"] = "\n\n".join(filter(None, message.get("thinking", ())))
    fields = {
        "messages": messages,
        "tools": tools.functions(),
        "tool_choice": tools.to_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "thinking_token_budget": body.thinking_token_budget,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    return Conversation.read(fields, "input")


def _read_call(item: Json, arguments: object) -> Json:
    function = {"name": flat_name(item.get("namespace"), item["name"]), "arguments": arguments}
    return {"id": item["call_id"], "function": function}


def _read_thought(item: Json) -> str:
    def texts(parts: Any) -> str:
        listed = (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ()
        return "\n\n".join(text for text in listed if isinstance(text, str))

    return texts(item.get("content")) or unseal(item.get("encrypted_content")) or texts(item.get("summary"))


def _read_content(field: str, content: object, is_result: bool = False) -> list[str | ImageSource]:
    def read(place: int, part: object) -> str | ImageSource:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                return text
            case {"type": "input_image", "image_url": str(url)}:
                return ImageSource(f"{field}.{place}", url)
            case {"type": "input_file"} if is_result:  # the user did not choose it, and could not take it back
                return "(a file, which this model cannot read)"
        raise InvalidRequest(f"{field}.{place}", "must be a part with a text, or an input_image with an image_url")

    if not isinstance(content, str | list):
        raise InvalidRequest(field, "must be a string or a list of parts")
    return [content] if isinstance(content, str) else [read(*each) for each in enumerate(content)]
