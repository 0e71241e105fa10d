"""Bound the work and memory that a request asks of a pipeline, with all its multipliers."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from djl_python.builtin.pipeline_requests.tasks import Task
from djl_python.builtin.tasks import FEATURES, QUESTIONS
from djl_python.properties_manager.properties import Properties
from protocol.config.media import PipelineLimits
from protocol.errors import InvalidRequest

_DEFAULT_TOKENS = 2**15
_DEFAULT_CONTEXT = 4096  # of a model that states none, such as T5, whose memory grows with the square of a prompt
_NO_LENGTH = 10**9  # a tokenizer that states none has a larger one
_CHARACTERS_PER_TOKEN = 128  # far more than a token has, since pipelines may truncate
_DEFAULT_TOP_K = 5
_MOST_DELIMITER_CHARACTERS = 16
_TEMPLATE = re.compile(r"(?:[^{}]|\{\{|\}\})*+(?:\{0?\}(?:[^{}]|\{\{|\}\})*+){0,4}")  # `{:>999999999}` is a gigabyte


def read_limits(configs: Properties) -> PipelineLimits:
    return PipelineLimits.parse({key: value for key, value in configs if key in PipelineLimits.model_fields}, "option.")


class ModelBounds:
    def __init__(self, pipeline: Any, limits: PipelineLimits, max_model_len: int | None) -> None:
        self.limits = limits
        self.context = max_model_len or _context_of(pipeline)
        self.tokens = limits.max_pipeline_tokens or max(_DEFAULT_TOKENS, self.context)


def _context_of(pipeline: Any) -> int:
    positions: int = getattr(pipeline.model.config.get_text_config(), "max_position_embeddings", None) or 0
    usual: int = getattr(getattr(pipeline, "tokenizer", None), "model_max_length", 0)
    return positions if positions > 0 else max(_DEFAULT_CONTEXT, usual if usual < _NO_LENGTH else 0)


class Work:
    """Raises InvalidRequest for what shows in the request itself. Its methods check what shows later."""

    def __init__(
        self, pipeline: Any, task: Task, bounds: ModelBounds, inputs: Any, parameters: list[tuple[str, str, Any]]
    ) -> None:
        self._pipeline, self._bounds, self._limits, self._parameters = pipeline, bounds, bounds.limits, parameters
        self._task = task
        is_words = pipeline.task in ("ner", "token-classification") and any(
            is_on for _, is_on in self._given("is_split_into_words")
        )
        items = _split(inputs, task, is_words)
        self._count = max([len(items), *(len(_split(text, task)) for _, text in self._given("text"))])
        self._check("inputs", self._count, "inputs", "max_pipeline_inputs")
        self._labels_field, self._labels = self._find_labels(items)
        self._check(self._labels_field, self._count * self._labels, "inputs times labels", "max_pipeline_inputs")
        self._check_templates()
        self._check_stops()
        self._check_strides()
        self._check_top_k(items)
        field, self._width = self._largest("num_beams", "num_return_sequences")
        if task.generates or self._width > 1:
            self._check(field, self._count * self._width, "sequences", "max_n")
        field, batch_size = self._largest("batch_size")
        self._check(field, batch_size, "inputs in a batch", "max_n")
        self._padded_together = self._count if task.generates else min(self._count, batch_size)
        if task.kind == "text" and not (task.takes_chats or is_words):
            texts = (item.get("text") if isinstance(item, dict) else item for item in items)
            batches = (len(each) for each in texts if isinstance(each, list))
            self._check("inputs", max(batches, default=1), "texts in a batch", "max_n")
        field, length = self._largest(
            "max_new_tokens", "max_length", "min_new_tokens", "min_length", "pad_to_multiple_of", "max_seq_len"
        )
        self._check_tokens(field, length * (self._count * self._width if task.generates else 1))

    def check_loaded(self, inputs: Any, parameters: dict[str, Any], audio_seconds: float) -> None:
        """Once the media are loaded, every string that is left is text. An input is read again for each label."""
        template = parameters.get("hypothesis_template")
        lengths = list(map(_characters, _split(inputs, self._task)))
        padded = max(sum(lengths), self._padded_together * max(lengths))
        characters = self._labels * (padded + self._count * _characters(template))
        characters += self._count * _characters(parameters)
        if characters > (most := self._bounds.tokens * _CHARACTERS_PER_TOKEN):
            limit = f"{most}, or {_CHARACTERS_PER_TOKEN} for each of option.max_pipeline_tokens"
            raise InvalidRequest(self._labels_field, f"asks for {characters} characters in all; the limit is {limit}")
        self._check_chunks(audio_seconds)

    @contextmanager
    def limiting_passes(self) -> Iterator[None]:
        """Only the model sees how many tokens come of templates, padding and truncation. It checks before a pass."""
        model, total = self._pipeline.model, 0
        encoder = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else None

        def check(module: Any, _: Any, arguments: dict[str, Any]) -> None:
            nonlocal total
            if (ids := arguments.get("input_ids")) is None or ids.ndim != 2:
                return
            if ids.shape[1] > self._bounds.context:
                problem = f"has {ids.shape[1]} tokens; the limit is {self._bounds.context} (option.max_model_len)"
                raise InvalidRequest("inputs", problem)
            if self._limits.max_prompt_tokens:
                self._check("inputs", ids.shape[1], "tokens", "max_prompt_tokens")
            total += ids.numel()
            at_once = ids.numel() * (self._width if module is encoder else 1)
            # One keeps each token, and the other makes as many passes as a context has windows.
            self._check_tokens("inputs", total if self._pipeline.task in (FEATURES, QUESTIONS) else at_once)

        with ExitStack() as hooks:
            for module in [model] if encoder is None else [model, encoder]:
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
            yield

    def _find_labels(self, items: list[Any]) -> tuple[str, int]:
        field, labels = "inputs", 1
        for where, given in self._given("candidate_labels", "text_queries"):
            field, labels = where, max(labels, _count_labels(given))
        own = [item.get("candidate_labels") or item.get("questions") for item in items if isinstance(item, dict)]
        return field, max([labels, *map(_count_labels, own)])

    def _check_templates(self) -> None:
        for where, template in self._given("hypothesis_template"):
            if not (isinstance(template, str) and _TEMPLATE.fullmatch(template)):
                raise InvalidRequest(where, "must be text with a plain {} for the label")
        for where, delimiter in self._given("delimiter"):
            if _characters(delimiter) > _MOST_DELIMITER_CHARACTERS:
                raise InvalidRequest(where, f"must have at most {_MOST_DELIMITER_CHARACTERS} characters")

    def _check_chunks(self, seconds: float) -> None:
        for field, length in self._given("chunk_length_s"):
            if isinstance(length, list):
                raise InvalidRequest(field, "must be a number")
            strides = [each if isinstance(each, list) else [each] * 2 for _, each in self._given("stride_length_s")]
            step = length - max((sum(pair[:2]) for pair in strides), default=length / 3)
            if length and step <= 0:
                raise InvalidRequest(field, "must be longer than its two strides")
            self._check(field, math.ceil(seconds / step) if length else 1, "chunks", "max_n")

    def _check_stops(self) -> None:
        """`generate` compares each of their characters with the whole vocabulary, so the length is of them all."""
        for field, stops in self._given("stop_sequence", "stop_sequences", "stop_strings"):
            strings = stops if isinstance(stops, list) else [stops]
            self._check(field, len(strings), "strings", "max_stop_sequences")
            self._check(field, sum(map(_characters, strings)), "characters", "max_stop_length")

    def _check_strides(self) -> None:
        """A stride is how far windows overlap. One near their length makes a window of each token."""
        for field, stride in self._given("stride", "doc_stride"):
            lengths = [length for _, length in self._given("max_seq_len")]
            window = min(self._bounds.context, self._pipeline.tokenizer.model_max_length, *lengths)
            if stride > (most := window * 3 // 4):
                raise InvalidRequest(field, f"is {stride}; the limit is {most}, three quarters of a window")

    def _check_top_k(self, items: list[Any]) -> None:
        """Other tasks have only so many labels, and to `generate` it is a filter."""
        if self._pipeline.task in ("fill-mask", QUESTIONS, "document-question-answering"):
            field, top_k = next(self._given("top_k"), ("inputs", _DEFAULT_TOP_K))
            mask = self._pipeline.task == "fill-mask" and self._pipeline.tokenizer.mask_token
            blanks = sum(str(item).count(mask) if mask else 1 for item in items)
            if not isinstance(top_k, int):
                raise InvalidRequest(field, "must be a whole number")
            if blanks * top_k > (most := _DEFAULT_TOP_K * self._limits.max_pipeline_inputs):
                limit = f"{most}, or {_DEFAULT_TOP_K} for each of option.max_pipeline_inputs"
                raise InvalidRequest(field, f"asks for {blanks * top_k} answers; the limit is {limit}")

    def _given(self, *names: str) -> Iterator[tuple[str, Any]]:
        return ((field, value) for field, name, value in self._parameters if name in names)

    def _largest(self, *names: str) -> tuple[str, int]:
        return max([("inputs", 1), *self._given(*names)], key=lambda pair: pair[1])

    def _check_tokens(self, field: str, count: int) -> None:
        self._check(field, count, "tokens in all", "max_pipeline_tokens", self._bounds.tokens)

    def _check(self, field: str, count: int, what: str, option: str, most: int | None = None) -> None:
        if count > (most := getattr(self._limits, option) if most is None else most):
            raise InvalidRequest(field, f"asks for {count} {what}; the limit is {most} (option.{option})")


def _split(inputs: Any, task: Task, is_words: bool = False) -> list[Any]:
    """The inputs that a pipeline sees. A chat is one, and so is a sentence that comes as words."""
    if not (isinstance(inputs, list | tuple) and inputs):
        return [inputs]
    is_chat = task.takes_chats and isinstance(inputs[0], dict) and {"role", "content"} <= inputs[0].keys()
    return [inputs] if is_chat or (is_words and isinstance(inputs[0], str)) else list(inputs)


def _count_labels(labels: Any) -> int:
    if isinstance(labels, list):  # perhaps a list for each image
        return max([len(labels), *(len(each) for each in labels if isinstance(each, list))])
    return len(labels) if isinstance(labels, dict) else labels.count(",") + 1 if isinstance(labels, str) else 1


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(str(key)) + _characters(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], str):  # a tokenizer may pad them to the longest
            return len(value) * max(map(_characters, value))
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0
