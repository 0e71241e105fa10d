"""Output formatters. One is called after each token, and returns the text to append to the response."""

from collections.abc import Callable
from typing import Any, TypeVar

from djl_python.lmi import async_formats, chat_formats, formats
from djl_python.lmi.formatter_styles import Formatter, adapt_output_formatter
from djl_python.request_io import RequestOutput, TextGenerationOutput, Token
from protocol.errors import InvalidRequest, shorten

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "get_output_formatter", "output_formatter"]

Function = TypeVar("Function", bound=Callable[..., Any])

# The names under which handlers import the built-in formatters.
_json_output_formatter = formats.format_json
_jsonlines_output_formatter = formats.format_lines
_json_chat_output_formatter = chat_formats.format_chat_json
_jsonlines_chat_output_formatter = chat_formats.format_chat_lines
_sse_chat_output_formatter = chat_formats.format_chat_sse
sse_response_formatter = formats.format_sse

JSON, JSON_LINES, EVENT_STREAM = "application/json", "application/jsonlines", "text/event-stream"

_BY_NAME: dict[str, tuple[Formatter, str]] = {
    "json": (formats.format_json, JSON),
    "jsonlines": (formats.format_lines, JSON_LINES),
    "sse": (formats.format_sse, EVENT_STREAM),
    "json_chat": (chat_formats.format_chat_json, JSON),
    "jsonlines_chat": (chat_formats.format_chat_lines, JSON_LINES),
    "sse_chat": (chat_formats.format_chat_sse, EVENT_STREAM),
    "3p": (formats.format_bedrock, JSON),
    "3p_stream": (formats.format_bedrock_lines, JSON_LINES),
    "json_async": (async_formats.format_json, JSON),
    "jsonlines_async": (async_formats.format_lines, JSON_LINES),
    "json_openai": (async_formats.format_openai, JSON),
    "jsonlines_openai": (async_formats.format_openai_lines, JSON_LINES),
}


def output_formatter(function: Function) -> Function:
    """Mark a function in `model.py` as the model's output formatter."""
    function.is_output_formatter = True  # type: ignore[attr-defined]
    return function


def get_output_formatter(chosen: object, stream: bool, tgi_compat: bool = False) -> tuple[Formatter, str | None]:
    """The formatter for a function, a name or None, and its content type."""
    if callable(chosen):
        formatter, is_async = adapt_output_formatter(chosen)
        return formatter, (JSON_LINES if stream else JSON) if is_async else None
    name = chosen or (("sse" if tgi_compat else "jsonlines") if stream else "json")
    if not isinstance(name, str) or name not in _BY_NAME:
        raise InvalidRequest("output_formatter", f"must be one of {', '.join(_BY_NAME)}, got {shorten(repr(name))}")
    return _BY_NAME[name]
