"""Stream from a transformers model outside the rolling batch."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from djl_python.serving.text.detokenizer import Detokenizer
from protocol.tokenizer.tokenizer import Tokenizer

_ENGINES = "Accelerate", "DeepSpeed", "transformers-neuronx"


class StreamingUtils:
    DEFAULT_MAX_NEW_TOKENS = 50

    @staticmethod
    def get_stream_generator(execution_engine: str) -> Callable[..., Iterator[list[str]]]:
        if execution_engine not in _ENGINES:
            raise ValueError(f"There is no stream generator for the engine {execution_engine!r}; use Accelerate")
        return StreamingUtils.use_hf_default_streamer

    @staticmethod
    def use_hf_default_streamer(
        model: Any, tokenizer: Any, inputs: str | list[str], device: Any = None, **kwargs: Any
    ) -> Iterator[list[str]]:
        """Yield, for each step of `model.generate(**kwargs)`, the new text of every prompt."""
        import torch

        if "seed" in kwargs:
            torch.manual_seed(kwargs.pop("seed"))
        if "max_length" not in kwargs:
            kwargs.setdefault("max_new_tokens", StreamingUtils.DEFAULT_MAX_NEW_TOKENS)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        side = "right" if model.config.is_encoder_decoder else "left"
        batch = tokenizer(inputs, return_tensors="pt", padding=True, padding_side=side, return_token_type_ids=False)
        kwargs.setdefault("pad_token_id", tokenizer.pad_token_id)
        steps = _generate_in_steps(model, batch.to(model.device) | kwargs)

        special, decoder = set(tokenizer.all_special_ids), Tokenizer.wrap(tokenizer.backend_tokenizer)
        rows = [Detokenizer(decoder, [token for token in prompt if token not in special]) for prompt in next(steps)]
        for tokens in steps:
            yield ["" if token in special else row.push(token) for row, token in zip(rows, tokens, strict=True)]


class _Streamer:
    def __init__(self) -> None:
        self.steps: SimpleQueue[Any] = SimpleQueue()

    def put(self, ids: Any) -> None:
        self.steps.put(ids.tolist())

    def end(self, *_: object) -> None:
        self.steps.put(None)


def _generate_in_steps(model: Any, arguments: Any) -> Iterator[Any]:
    """Yield the prompts' ids, then each step's. Closing the iterator stops the generation."""
    from transformers import StoppingCriteriaList

    streamer, is_closed = _Streamer(), threading.Event()
    criteria: Any = StoppingCriteriaList([*arguments.pop("stopping_criteria", ()), lambda *_, **__: is_closed.is_set()])
    with ThreadPoolExecutor(1, "generate") as thread:
        generating = thread.submit(model.generate, **arguments, streamer=streamer, stopping_criteria=criteria)
        generating.add_done_callback(streamer.end)
        try:
            yield from iter(streamer.steps.get, None)
        finally:
            is_closed.set()
        generating.result()
