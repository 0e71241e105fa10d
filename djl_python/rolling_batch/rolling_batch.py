"""The base class of a rolling backend."""

import functools
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from djl_python.errors import explain, users_traceback
from djl_python.request import Request
from djl_python.request_io import Token
from djl_python.serving.replies import Item, failed_item, unfinished

__all__ = ["Request", "RollingBatch", "Token", "failed_item", "stop_on_any_exception"]

logger = logging.getLogger(__name__)


def stop_on_any_exception(inference: Callable[..., list[Item]]) -> Callable[..., list[Item]]:
    """If `inference` raises, end every request in the step with an error, and reset the backend."""

    @functools.wraps(inference)
    def guarded(self: "RollingBatch", new_requests: list[Request], *args: Any, **kwargs: Any) -> list[Item]:
        count = len(self.active_requests) + len(new_requests)
        try:
            return inference(self, new_requests, *args, **kwargs)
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
    def __init__(self, configs: Any = None) -> None:
        self.configs = configs
        self.active_requests: list[Request] = []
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

    def postprocess_results(self) -> list[Item]:
        """An item for each active request. Those that end here stop being active."""
        items = [self._report(request) for request in self.active_requests]
        self.active_requests = unfinished(self.active_requests, items)
        self._tokens_reported = {request: request.count_tokens() for request in self.active_requests}
        return items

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
