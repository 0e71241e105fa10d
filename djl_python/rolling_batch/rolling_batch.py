"""The base class of a rolling backend."""

import copy
import functools
import inspect
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from djl_python.errors import explain, users_traceback
from djl_python.output_formatter import get_output_formatter
from djl_python.request import Request
from djl_python.request_io import TextInput, Token
from djl_python.serving.replies import Item, failed_item, unfinished

__all__ = ["Request", "RollingBatch", "Token", "failed_item", "stop_on_any_exception"]

logger = logging.getLogger(__name__)


class ParsedParameters(dict[str, Any]):
    """A request's parameters for the signature of DJL 0.27. They lead back to the rest of what was parsed."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.request_input.parameters)
        self.request_input = request.request_input


@functools.lru_cache(8)  # each step asks
def arguments_of(inference: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """With `parameters` among them it can be called as in DJL 0.27, with every request at each step."""
    return inspect.signature(inference).parameters


def stop_on_any_exception(inference: Callable[..., list[Item]]) -> Callable[..., list[Item]]:
    """If `inference` raises, end every request in the step with an error, and reset the backend."""

    @functools.wraps(inference)
    def guarded(self: "RollingBatch", *args: Any, **kwargs: Any) -> list[Item]:
        first, *others = *args, *kwargs.values()
        is_whole_batch = others and "parameters" in arguments_of(inference)
        count = len(first) if is_whole_batch else len(self.active_requests) + len(first)
        try:
            return inference(self, *args, **kwargs)
        except Exception as error:
            logger.error("The rolling batch failed.\n%s", users_traceback(error))
            self.reset()
            return [failed_item(explain(error)) for _ in range(count)]

    return guarded


class _IdCounter:
    def __init__(self) -> None:
        self.reset()

    def next_id(self) -> int:
        return next(self._ids)

    def reset(self) -> None:
        self._ids = itertools.count()


class RollingBatch(ABC):
    def __init__(self, configs: Any = None, **kwargs: Any) -> None:
        self.configs = configs
        self.active_requests: list[Request] = []
        self.pending_requests: list[Request] = []  # DJL 0.27's. None waits here.
        self._output_formatter = kwargs.get("output_formatter") or getattr(configs, "output_formatter", None)
        self.req_id_counter = _IdCounter()
        self._tokens_reported: dict[Request, int] = {}

    @abstractmethod
    def inference(self, new_requests: list[Request]) -> list[Item]:
        """Take one step: `add_new_requests`, set tokens on the active requests, return `postprocess_results()`."""

    @abstractmethod
    def preprocess_requests(self, requests: list[Request]) -> Any:
        """Turn requests into whatever the backend computes on."""

    def get_tokenizer(self) -> Any:
        return None

    def get_model_config(self) -> Any:
        return None

    def get_huggingface_model_config(self) -> Any:
        return None

    def add_lora(self, lora_name: str, lora_path: str, long_lora_max_len: int | None = None) -> Any:
        raise NotImplementedError("This backend has no LoRA adapters")

    def remove_lora(self, lora_name: str) -> Any:
        raise NotImplementedError("This backend has no LoRA adapters")

    def pin_lora(self, lora_name: str) -> Any:
        raise NotImplementedError("This backend has no LoRA adapters")

    def reset(self) -> None:
        self.active_requests, self._tokens_reported = [], {}
        self.req_id_counter.reset()

    def add_new_requests(self, requests: list[Request]) -> list[Request]:
        self.active_requests += requests
        return requests

    def get_new_requests(
        self, input_data: list[Any], parameters: list[dict[str, Any]], batch_size: int, adapters: Any = None
    ) -> list[Request]:
        """DJL 0.27's. The entries past the active requests become requests, and active."""
        new = range(len(self.active_requests), batch_size)
        return self.add_new_requests(
            [self._make_request(input_data[at], parameters[at], adapters and adapters[at]) for at in new]
        )

    def get_content_type(self) -> str | None:
        return get_output_formatter(self._output_formatter, stream=False)[1]

    def postprocess_results(self) -> list[Item]:
        """An item for each active request. Those that end here stop being active."""
        items = [self._report(request) for request in self.active_requests]
        self.active_requests = unfinished(self.active_requests, items)
        self._tokens_reported = {request: request.count_tokens() for request in self.active_requests}
        return items

    def _make_request(self, text: Any, parameters: dict[str, Any], adapter: Any) -> Request:
        given = copy.copy(getattr(parameters, "request_input", None)) or TextInput(self.req_id_counter.next_id())
        given.input_text, given.parameters, given.adapters = text, dict(parameters), adapter or given.adapters
        given.output_formatter = parameters.get("output_formatter") or given.output_formatter or self._output_formatter
        return Request(given)

    def _report(self, request: Request) -> Item:
        if request.error_message or request.error_code:
            return failed_item(request.error_message or "The request failed", request.error_code or 424)
        tokens = request.count_tokens() - self._tokens_reported.get(request, 0)
        return take_formatted(request) | {"tokens": tokens}


def take_formatted(request: Request) -> Item:
    """A request's new text. A formatter that raises fails this request alone."""
    try:
        data = request.get_next_token()
    except Exception as error:
        logger.error("The output formatter failed.\n%s", users_traceback(error))
        return failed_item(f"The output formatter failed. {explain(error)}")
    request.reset_next_token()
    return {"data": data, "last": request.is_last_token(), "content_type": request.get_content_type() if data else None}
