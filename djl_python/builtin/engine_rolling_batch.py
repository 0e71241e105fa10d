"""Our engine as a rolling backend."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from djl_python.builtin.pipeline_requests.work import read_limits
from djl_python.builtin.replies import FormattedWriter
from djl_python.builtin.schema import to_generation_request
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.rolling_batch.rolling_batch import RollingBatch
from djl_python.serving.adapters import LoraManager
from djl_python.serving.hub import locate_model
from djl_python.serving.loading import load_generator
from djl_python.serving.loop import EngineLoop
from djl_python.serving.preparation import Parsed, Preparer, Procedure, already_parsed
from djl_python.serving.replies import Item, ItemWriter, unfinished
from djl_python.serving.vision.loading import load_image_encoder
from djl_python.utils import add_items
from protocol.config.media import ImageLimits
from protocol.config.settings import AdapterOptions, DeviceOptions
from protocol.lmi import adapter_name
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire import batch
from protocol.wire.generation import GenerationRequest
from protocol.wire.journal import decode_journals
from protocol.wire.model_info import ModelInfo

if TYPE_CHECKING:
    from djl_python.builtin.speech import SpeechCalls

logger = logging.getLogger(__name__)

_SMALL_REQUEST_BYTES = 2**15

Parser = Callable[[Input], Request | Procedure | Item]


class EngineRollingBatch(RollingBatch):
    """`step` answers the frontend directly. `inference` serves handlers that parse requests themselves."""

    def __init__(self, model_id_or_path: str, properties: dict[str, Any], *_: Any, **kwargs: Any) -> None:
        super().__init__(Properties.parse(properties | {"model_id": str(model_id_or_path)}, "option."), **kwargs)
        self.folder = locate_model(Path(self.configs.model_dir or "."), self.configs)
        for_adapters, for_images = AdapterOptions.parse(properties, "option."), ImageLimits.parse(properties, "option.")
        for_device = DeviceOptions.parse(properties, "option.")
        self.generator, self.info = load_generator(self.folder, self.configs, for_device)
        if image_encoder := load_image_encoder(
            Checkpoint(self.folder), for_images, self.configs, self.generator.engine
        ):
            self.info = self.info.taking_images(image_encoder.placeholder, for_images)
        self.adapters = LoraManager(self.generator, self.info.chat_template, self.configs, for_adapters)
        self._preparer = Preparer(self.generator, self.configs, self.adapters, image_encoder)
        self.speech = self._load_speech() if self.info.model_type == "whisper" else None
        self.loop = EngineLoop(self._preparer, _end_worker)
        self._reported: dict[str, int] = {}
        sys.setswitchinterval(0.001)  # a step waits this long, a dozen times, for each thread that parses a large body

    def step(self, inputs: Input, parse: Parser) -> Output:
        if not inputs.is_batch():
            raise ValueError("The engine got a plain call, but serves a rolling batch; set option.rolling_batch=auto")
        if inputs.properties.get(batch.RESET) == "true":
            self.reset()
        if not self.configs.threads and (cpus := inputs.properties.get(batch.CPUS)):
            self.generator.engine.thread_pool.active = int(cpus)
        typed, cancelled, paused = (
            batch.split_positions(inputs.properties.get(key)) for key in (batch.TYPED, batch.CANCELLED, batch.PAUSED)
        )
        known, journals = len(self.loop.requests), decode_journals(inputs.content.get(batch.JOURNALS))
        for position, item in enumerate(inputs.get_batches()[known:] if inputs.get_batch_size() > known else [], known):
            parsed = self._parse_typed(item) if position in typed else self.parse_later(parse, item)
            self.loop.add(parsed, journals.get(position))
        for position, request in enumerate(self.loop.requests):
            request.is_paused = position in paused
            if position in cancelled:
                self.loop.cancel(request)
        return self._with_statistics(add_items(Output(), self.loop.step()))

    def inference(self, new_requests: list[Any], parameters: Any = None, adapters: Any = None) -> list[Item]:
        """With `parameters`, the first argument holds the prompts of the whole batch, as in DJL 0.27."""
        if parameters is None:
            self.add_new_requests(new_requests)
        else:
            new_requests = self.get_new_requests(new_requests, parameters, len(new_requests), adapters)
        for parsed in self.preprocess_requests(new_requests):
            self.loop.add(parsed)
        self.active_requests = unfinished(self.active_requests, items := self.loop.step())
        return items

    def preprocess_requests(self, requests: list[Request]) -> list[Parsed]:
        return [self._preparer.parsers.submit(partial(self._prepare, request)) for request in requests]

    def parse_later(self, parse: Parser, item: Input) -> Parsed:
        return self._preparer.parsers.submit(lambda: self._prepare(parse(item)))

    def reset(self) -> None:
        super().reset()
        self.loop.reset()

    def add_lora(self, lora_name: str, lora_path: str, long_lora_max_len: int | None = None) -> Any:
        self.adapters.register(lora_name, Path(lora_path))
        return True

    def remove_lora(self, lora_name: str) -> Any:
        self.adapters.unregister(lora_name)
        return True

    def pin_lora(self, lora_name: str) -> Any:
        self.adapters.register(lora_name, self.adapters.find(lora_name).folder, pins=True)
        return True

    def chat_model(self, adapter_name: str | None) -> tuple[ModelInfo, Tokenizer]:
        """With the chat template and the tokenizer of that adapter."""
        if not adapter_name:
            return self.info, self.generator.tokenizer
        adapter = self.adapters.find(adapter_name)
        variant = self.adapters.variant_of(adapter) if adapter.has_own_tokenizer else self.generator.variant
        return self.info.with_template(adapter.chat_template), variant.tokenizer

    def get_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.configs.trust_remote_code)

    def get_huggingface_model_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.configs.trust_remote_code)

    get_model_config = get_huggingface_model_config

    def _load_speech(self) -> "SpeechCalls":
        from djl_python.builtin.speech import SpeechCalls
        from djl_python.serving.speech.transcriber import Transcriber

        return SpeechCalls(Transcriber(Checkpoint(self.folder), self._preparer), read_limits(self.configs))

    def _parse_typed(self, item: Input) -> Parsed:
        """It needs no tokenising, so unless it is large it skips the parsing threads and keeps its place in line."""
        if self.speech:
            return self._preparer.parsers.submit(partial(self.speech.read_typed, item))
        if len(item.get_as_bytes()) <= _SMALL_REQUEST_BYTES:
            with contextlib.suppress(ValueError):  # a thread will find the same, and report it
                return already_parsed(_read_typed(item))
        return self._preparer.parsers.submit(partial(_read_typed, item))

    def _prepare(self, request: Request | Procedure | Item) -> ItemWriter | Procedure | Item:
        if not isinstance(request, Request):
            return request
        if self.configs.stop_sequence and not {"stop", "stop_sequences"} & request.parameters.keys():
            request.parameters["stop_sequences"] = self.configs.stop_sequence
        if self.configs.enable_lora:  # where there are adapters, a misspelt one must not pass for the model
            request.adapter = request.adapter or request.parameters.get("adapter_id")
        _, tokenizer = self.chat_model(adapter_name(request.adapter))
        return FormattedWriter(to_generation_request(request, tokenizer, self.info), request)

    def _with_statistics(self, output: Output) -> Output:
        scheduler, speculator = self.generator.engine.scheduler, self.generator.engine.speculator
        pool = scheduler.pool
        output.properties[batch.KV_USED] = pool.in_use * pool.block_tokens
        output.properties[batch.KV_CAPACITY] = pool.capacity * pool.block_tokens
        totals = {
            batch.PREFIX_QUERIED: scheduler.tokens_admitted,
            batch.PREFIX_FOUND: scheduler.tokens_reused,
            batch.DRAFTED: speculator.drafted,
            batch.ACCEPTED: speculator.accepted,
        }
        if totals != self._reported:
            output.properties |= {key: total - self._reported.get(key, 0) for key, total in totals.items()}
            self._reported = totals
        return output


def _read_typed(item: Input) -> ItemWriter:
    request = GenerationRequest.decode(item.get_as_bytes())
    return ItemWriter(request.model_copy(update={"tenant": item.properties.get(batch.TENANT, "")}))


def _end_worker() -> None:
    logger.exception("This worker ends, so that another can take its place")
    os._exit(1)
