"""From a call's items to requests, through the model's input formatter if it has one."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from djl_python.encode_decode import decode
from djl_python.errors import describe_parse_error
from djl_python.inputs import Input
from djl_python.lmi import bodies
from djl_python.lmi.formatter_styles import takes_payload
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.request_io import RequestInput, TextInput
from protocol.errors import InvalidRequest
from protocol.json.schema import parse_json_object
from protocol.lmi import ADAPTER_HEADER, adapter_name, choose_adapter
from protocol.wire.batch import RESET, TENANT

Function = TypeVar("Function", bound=Callable[..., Any])

_REQUEST_IDS = itertools.count()
_DEFAULTS = Properties()
_ROLLING_DEFAULTS = None, "json_chat", "jsonlines_chat"  # the formats of a request that names none
ADAPTER_FORMATTERS = "adapter_formatters"  # a property of an entry in the adapter registry


@dataclass
class ParsedInput:
    requests: list[Request] = field(default_factory=list)  # the new ones that could be parsed
    errors: dict[int, str] = field(default_factory=dict)  # by position
    batch: list[Input] = field(default_factory=list)


def input_formatter(function: Function) -> Function:
    """Mark a function in `model.py` as the model's input formatter."""
    function.is_input_formatter = True  # type: ignore[attr-defined]
    return function


def init_handler(function: Function) -> Function:
    """Mark a function in `model.py` as what loads a tabular model."""
    function.is_init_handler = True  # type: ignore[attr-defined]
    return function


def prediction_handler(function: Function) -> Function:
    """Mark a function in `model.py` as what runs a tabular model."""
    function.is_prediction_handler = True  # type: ignore[attr-defined]
    return function


def parse_input_with_formatter(inputs: Input, **kwargs: Any) -> ParsedInput:
    """Parse the items that `kwargs["rolling_batch"]` does not hold yet, or all of them if there is none."""
    rolling_batch = kwargs.get("rolling_batch")
    if rolling_batch and inputs.properties.get(RESET) == "true":
        rolling_batch.reset()  # first, or its stale requests would hide the newcomers
    known = len(rolling_batch.active_requests) if rolling_batch else 0
    parsed = ParsedInput(batch=inputs.get_batches())
    for position, item in enumerate(parsed.batch[known:], start=known):
        try:
            parsed.requests.append(parse_request(item, inputs.properties, kwargs))
        except Exception as error:
            parsed.errors[position] = describe_parse_error(error)
    return parsed


def parse_request(item: Input, call_properties: dict[str, Any], kwargs: dict[str, Any]) -> Request:
    configs = kwargs.get("configs") or _DEFAULTS
    owner, own = _find_adapter_formatters(item, configs, kwargs)
    reader = own.get("input_formatter") or configs.input_formatter or call_properties.get("input_formatter")
    writer = own.get("output_formatter") or configs.output_formatter or call_properties.get("output_formatter")
    if reader and not takes_payload(reader, configs.async_mode or "input_formatter" in own):
        parsed = reader(item, **kwargs)
        if not isinstance(parsed, RequestInput):
            raise TypeError(f"An input formatter must return a RequestInput, not {type(parsed).__name__}")
        if owner and isinstance(parsed, TextInput):
            parsed.adapters = owner
    else:
        fields = _decode_body(item, configs, kwargs)
        fields = reader(fields, tokenizer=kwargs.get("tokenizer")) if reader else fields
        adapter = owner or _choose_adapter(item, fields, kwargs)
        parsed = _read_fields(fields, adapter, configs, writer, kwargs)
        parsed.adapters, parsed.model_name = adapter, getattr(configs, "served_model_name", None) or parsed.model_name

    parsed.request_id = next(_REQUEST_IDS)
    parsed.client_request_id = item.get_property("requestId")
    parsed.tenant = item.properties.get(TENANT, "")
    parsed.tgi_compat = parsed.tgi_compat or configs.tgi_compat
    parsed.output_formatter = parsed.parameters.get("output_formatter") or parsed.output_formatter or writer
    if getattr(configs, "async_replies", None) and parsed.output_formatter in _ROLLING_DEFAULTS:
        framing = "jsonlines" if parsed.parameters.get("stream") else "json"
        parsed.output_formatter = f"{framing}_{'openai' if parsed.is_chat else 'async'}"
    if isinstance(parsed, TextInput) and parsed.tokenizer is None:
        parsed.tokenizer = kwargs.get("tokenizer")
    if kwargs.get("rolling_batch") and parsed.parameters.get("seed") is None and item.contains_key("seed"):
        parsed.server_parameters["seed"] = int(item.get_as_string("seed"))
    return Request(parsed)


def _choose_adapter(item: Input, fields: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    registered = kwargs.get("adapter_registry") or ()
    return choose_adapter(item.get_property(ADAPTER_HEADER), item.content.get("adapter"), fields, registered)[1]


def _find_adapter_formatters(item: Input, configs: object, kwargs: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Those that the request's adapter has in its own `model.py`, after its name."""
    registry = dict(kwargs.get("adapter_registry") or {})
    found = {
        name: formatters
        for name, entry in registry.items()
        if isinstance(entry, Input) and (formatters := entry.properties.get(ADAPTER_FORMATTERS))
    }
    if not found:
        return None, {}
    fields = {}
    with contextlib.suppress(InvalidRequest):  # its input formatter may take what is not JSON
        fields = _decode_body(item, configs, kwargs)
    name = adapter_name(_choose_adapter(item, fields, kwargs))
    return (name, found[name]) if name in found else (None, {})


def _decode_body(item: Input, configs: object, kwargs: dict[str, Any]) -> Any:
    content_type = (item.get_property("Content-Type") or "").lower()
    # `curl -d` calls any body a form, and a rolling batch takes nothing but JSON.
    if kwargs.get("rolling_batch") or not content_type or "json" in content_type or "urlencoded" in content_type:
        return parse_json_object(item.get_as_bytes(), configs if isinstance(configs, Properties) else _DEFAULTS)
    return decode(item, content_type)


def _read_fields(
    fields: dict[str, Any], adapter: Any, configs: Properties, writer: object, kwargs: dict[str, Any]
) -> TextInput:
    backend = kwargs.get("rolling_batch")
    is_completion = backend and "prompt" in fields and "inputs" not in fields and not configs.bedrock_compat
    if "messages" not in fields and not is_completion:
        return bodies.read_bedrock(fields) if configs.bedrock_compat else bodies.read_prompt(fields)
    if not backend:
        raise InvalidRequest("messages", "a conversation needs the rolling batch")
    chat_model = getattr(backend, "chat_model", None)  # only our engine has it
    model, tokenizer = chat_model(adapter_name(adapter)) if chat_model else (None, kwargs.get("tokenizer"))
    if "messages" in fields:
        return bodies.read_chat(fields, model, tokenizer, writer)
    return bodies.read_completion(fields, model, writer)
