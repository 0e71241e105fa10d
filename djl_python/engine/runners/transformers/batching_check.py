"""Find out at load whether a runner's way of batching leaves a model's logits as they are."""

import math
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from djl_python.engine.errors import Unsupported
from djl_python.engine.runner import Runner
from djl_python.engine.runners.transformers.attention_interface import AttentionCall, attending
from djl_python.engine.runners.transformers.model import TorchModel
from djl_python.engine.sequence import Chunk, TokenSequence
from protocol.errors import LoadError, shorten
from protocol.wire.generation import GenerationRequest

_PROMPT_LENGTHS = 9, 5  # each sequence fits one block
_DECODES = 2
_SHARED = 3  # tokens that begin both prompts
# A share of the logits' range, and how many rows may pass it. A fault spoils several, and 16-bit rounding a rare one.
_TOLERANCES = {torch.float32: (1e-3, 0), torch.float16: (0.04, 1), torch.bfloat16: (0.08, 1)}


class BatchingCheck:
    def __init__(self, model: TorchModel) -> None:
        """The model must still attend in its own way. Raises LoadError if no runner could serve it."""
        random = np.random.default_rng(0)
        self._texts = [random.integers(model.vocab_size, size=size + _DECODES).tolist() for size in _PROMPT_LENGTHS]
        self._texts[1][:_SHARED] = self._texts[0][:_SHARED]
        self._expected = [
            model.run(input_ids=model.tensor([text])).logits[0].float().cpu().numpy() for text in self._texts
        ]
        self._tolerance, self._strays = _TOLERANCES[model.dtype]
        first, second = (logits[:_SHARED] for logits in self._expected)
        if (np.abs(first - second).max(1) > self._tolerance * np.ptp(first, 1)).all():
            raise LoadError("The model is not causal: its logits depend on later tokens, so it cannot generate")
        self._counts_cached_tokens = _counts_cached_tokens(model)

    def check(self, runner: Runner) -> None:
        """Raises Unsupported unless two prompts in one step, and then their decodes, give the same logits."""
        if self._counts_cached_tokens:
            raise Unsupported("it takes a token's position from the length of its cache")
        requests = (GenerationRequest(prompt_ids=text[:-_DECODES], max_new_tokens=_DECODES) for text in self._texts)
        sequences = list(map(TokenSequence, requests))
        runner.reserve(len(sequences))
        for block, sequence in enumerate(sequences):
            sequence.blocks = [block]
        errors = []
        for _ in range(_DECODES + 1):
            logits = np.empty((len(sequences), runner.vocab_size), np.float32)
            chunks = [Chunk(each, each.num_computed, len(each.tokens), len(each.tokens) - 1) for each in sequences]
            try:
                runner.forward(chunks, logits)
            except Exception as error:  # a model can raise anything on input that it did not expect
                raise _as_unsupported(error) from None
            for sequence, text, expected, row in zip(sequences, self._texts, self._expected, logits, strict=True):
                sequence.num_computed = len(sequence.tokens)
                sequence.tokens = text[: sequence.num_computed + 1]
                wanted = expected[sequence.num_computed - 1, : len(row)]
                errors.append(np.abs(row - wanted).max() / np.ptp(wanted))
        if np.isnan(errors).any() or sum(error > self._tolerance for error in errors) > self._strays:
            raise Unsupported("its logits in a batch differ from those of a plain pass")


def survey_attention(model: TorchModel) -> list[AttentionCall]:
    """The calls to attention in a pass, in their order. Raises Unsupported if pages cannot hold all of its state."""
    if not model.caches_only_attention:
        raise Unsupported("it keeps a state other than keys and values")
    if model.rope_switch:
        raise Unsupported("LongRoPE makes its keys depend on the longest sequence in a step")
    found: list[AttentionCall] = []

    def note(call: AttentionCall) -> torch.Tensor:
        found.append(call)
        return call.queries.new_zeros(1, call.queries.shape[2], call.queries.shape[1], call.values.shape[3])

    try:
        with attending(model.config, note):
            model.run(input_ids=model.tensor([[1, 2]]), use_cache=False)
    except Exception as error:
        if found or isinstance(error, Unsupported):
            raise _as_unsupported(error) from None
    if not found:
        raise Unsupported("it does not use transformers' attention interface")
    return found


class _CacheOfUnknownLength(DynamicCache):
    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return math.nan


def _counts_cached_tokens(model: TorchModel) -> bool:
    """Whether the cache's length reaches the logits, though positions and a finished mask are given.

    In a batch that length is no sequence's own. Short prompts need not show it: Llama 4 scales its queries by it, but
    only past `floor_scale` positions. A NaN shows it at any length.
    """
    if not (model.caches_only_attention and model.cache_argument and "position_ids" in model.accepted):
        return False
    token, mask = model.tensor([[1]]), torch.zeros(1, 1, 1, 1, dtype=model.dtype, device=model.device)
    cache: dict[str, Any] = {model.cache_argument: _CacheOfUnknownLength(config=model.config), "use_cache": True}
    try:
        logits = model.run(input_ids=token, position_ids=token, attention_mask=mask, **cache).logits
    except Exception:  # it needs the length as a size or an index, and the short prompts show what comes of that
        return False
    return bool(logits.isnan().any())


def _as_unsupported(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    return Unsupported(f"it fails on a batch with {shorten(repr(error), 200)}")
