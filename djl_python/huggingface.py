"""The built-in handler. The worker loads and calls it like any other, and users' handlers may wrap its service."""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from djl_python.builtin import adapter_calls, tasks
from djl_python.builtin.embeddings import answer_typed, answer_with_vectors
from djl_python.builtin.engine_rolling_batch import EngineRollingBatch
from djl_python.builtin.sessions import answer_session_request
from djl_python.builtin.tasks import CLASSIFICATION, EMBEDDING, FEATURES
from djl_python.engine.encoders.refusals import BadWeights
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.input_parser import parse_input_with_formatter, parse_request
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.progress import report_progress
from djl_python.properties_manager.properties import Properties
from djl_python.request import Request
from djl_python.request_io import TextInput
from djl_python.rolling_batch.rolling_batch import ParsedParameters, RollingBatch
from djl_python.serving.encoder import Encoder
from djl_python.serving.hub import locate_model
from djl_python.serving.model_files import announce_model
from djl_python.serving.preparation import Procedure
from djl_python.serving.replies import Item
from djl_python.session_manager import SessionManager
from djl_python.utils import rolling_batch_inference
from protocol.compatibility import review_options
from protocol.config.settings import EncoderOptions, Options
from protocol.errors import PARSE_FAILURE, LoadError
from protocol.wire import messages
from protocol.wire.batch import TYPED
from protocol.wire.messages import MODEL_FOLDER, TAKES_ENCODINGS
from protocol.wire.transcription import SPEECH_INFO

logger = logging.getLogger(__name__)

ROLLSERVE_CAPABILITIES = {messages.TAKES_TYPED_REQUESTS, messages.CAN_CANCEL, messages.CAN_PAUSE, messages.CAN_RESUME}


def get_rolling_batch_class_from_str(rolling_batch_type: str) -> Callable[..., RollingBatch]:
    """Every name selects our engine. A handler may replace this function to bring a backend of its own."""
    return EngineRollingBatch


class HuggingFaceService:
    """Serves a rolling batch if `rolling_batch` is set and not `disable`, and otherwise an embedder or a pipeline."""

    def __init__(self) -> None:
        self.initialized = False
        self.rolling_batch: Any = None
        self.hf_pipeline: Any = None
        self.encoder: Encoder | None = None
        self.adapter_registry: dict[str, Any] = {}
        self.was_asked_to_roll = True  # else an encoder-decoder model gives a pipeline's replies on DJL's routes
        self._pipeline_lock = threading.Lock()

    def initialize(self, properties: dict[str, Any]) -> None:
        self.hf_configs = configs = Properties.parse(properties, "option.")
        self._sessions = SessionManager(properties)
        backend = get_rolling_batch_class_from_str(configs.rolling_batch.value) if configs.is_rolling else None
        if backend in (None, EngineRollingBatch):
            _honour_or_refuse(properties)
        if backend is EngineRollingBatch:
            self.rolling_batch = backend(str(self._folder), properties)
        elif backend:
            self.rolling_batch = backend(configs.model_id_or_path, properties)
        else:
            tasks.refuse_engine_options(configs, checkpoint := Checkpoint(self._folder), configs.enable_lora)
            if (task := tasks.choose_task(configs, checkpoint)) in (EMBEDDING, tasks.RERANKING):
                own = EncoderOptions.parse(properties, "option.")
                self.encoder = Encoder(self._folder, configs, own, task == tasks.RERANKING)
            else:
                self._load_pipeline(task)
        if type(self).parse_input is not _OWN_PARSE_INPUT or "parse_input" in vars(self):
            configs.input_formatter = self._call_parse_input
        # transformers takes seconds to import, so its objects are built only if users' code may read them.
        is_customised = (
            configs.input_formatter or callable(configs.output_formatter) or not (self.has_engine or self.encoder)
        )
        self.input_format_args = {
            "configs": configs,
            "tokenizer": self.tokenizer if is_customised else None,
            "model_config": self.model_config if is_customised else None,
            "rolling_batch": self.rolling_batch,
            "is_rolling_batch": configs.is_rolling,
            "adapter_registry": self.adapter_registry,
            "peft_config": None,
            "image_placeholder_token": None,
            "is_mistral_tokenizer": False,
        }
        self.initialized = True

    def inference(self, inputs: Input) -> Output:
        if self.has_engine:
            output: Output = self.rolling_batch.step(
                inputs, partial(self.parse_item, call_properties=inputs.properties)
            )
            return output
        if self.encoder and TYPED in inputs.properties:
            return answer_typed(self.encoder, inputs)
        if self.encoder and not self.hf_pipeline:
            return answer_with_vectors(self.encoder, inputs, self.input_format_args)
        parsed = parse_input_with_formatter(inputs, **self.input_format_args)
        if self.rolling_batch:
            return rolling_batch_inference(parsed, inputs, Output(), self.rolling_batch)
        from djl_python.builtin.pipelines import answer_with_pipeline

        return answer_with_pipeline(self.hf_pipeline, self.hf_configs, parsed, inputs.is_batch())

    def add_encoder_to_pipeline(self, properties: dict[str, Any]) -> None:
        """For TEI's and OpenAI's routes. DJL's go on giving the pipeline's output, also if this fails."""
        task = getattr(self.hf_pipeline, "task", None)
        if task in (CLASSIFICATION, "sentiment-analysis", FEATURES) and self.tokenizer:
            try:
                own = EncoderOptions.parse(properties, "option.")
                self.encoder = Encoder(self._folder, self.hf_configs, own, task != FEATURES, self.model)
            except BadWeights:
                raise
            except Exception as error:  # a model that takes more than text can raise anything
                logger.warning("This model is served on DJL's routes only: %s", error)

    def register_adapter(self, inputs: Input) -> Output:
        return self._register(inputs, "registered")

    def update_adapter(self, inputs: Input) -> Output:
        return self._register(inputs, "updated")

    def unregister_adapter(self, inputs: Input) -> Output:
        return adapter_calls.unregister(self.rolling_batch, self.adapter_registry, inputs)

    def parse_item(self, item: Input, call_properties: dict[str, Any]) -> Request | Procedure | Item:
        configs, engine = self.hf_configs, self.rolling_batch
        if engine.speech:
            procedure = not configs.input_formatter and engine.speech.read_raw(item)
            return procedure or self._ask_pipeline(item, tasks.SPEECH)
        if engine.info.decoder_prompt and not self.was_asked_to_roll:
            return self._ask_pipeline(item, configs.task or tasks.SEQUENCE_TO_SEQUENCE)
        if configs.enable_stateful_sessions and (answer := answer_session_request(self._sessions, item, configs)):
            return answer
        return parse_request(item, call_properties, self.input_format_args)

    def parse_input(self, inputs: Input, tokenizer: Any = None, output_formatter: Any = None) -> tuple[Any, ...]:
        """What handlers for DJL 0.28 and before replace: prompts, prompts for each item, parameters, errors, items."""
        configs = self.hf_configs.model_copy(update={"input_formatter": None})
        backend = self.rolling_batch if inputs.is_batch() else None
        parsed = parse_input_with_formatter(inputs, configs=configs, rolling_batch=backend)
        requests = [*(backend.active_requests if backend else ()), *parsed.requests]
        prompts = [each.input_text if isinstance(each.input_text, list) else [each.input_text] for each in requests]
        parameters = [ParsedParameters(each) for each, texts in zip(requests, prompts, strict=True) for _ in texts]
        return (
            [text for texts in prompts for text in texts],
            list(map(len, prompts)),
            parameters,
            parsed.errors,
            parsed.batch,
        )

    @property
    def has_engine(self) -> bool:
        """False for a subclass too, which may have overridden the `inference` that `step` would skip."""
        return type(self.rolling_batch) is EngineRollingBatch

    @cached_property
    def tokenizer(self) -> Any:
        if self.rolling_batch:
            return self.rolling_batch.get_tokenizer()
        return getattr(self.hf_pipeline, "tokenizer", None) if self.hf_pipeline else self._load_with("AutoTokenizer")

    @cached_property
    def model_config(self) -> Any:
        return self.rolling_batch.get_huggingface_model_config() if self.rolling_batch else self.model.config

    @cached_property
    def model(self) -> Any:
        """Beside the engine this is a second copy of the weights, loaded on first use."""
        if self.hf_pipeline:
            return self.hf_pipeline.model
        return self._load_with("AutoModel" if self.encoder else "AutoModelForCausalLM")

    @cached_property
    def _folder(self) -> Path:
        return _locate(Path(self.hf_configs.model_dir or "."), self.hf_configs)

    def _register(self, inputs: Input, done: str) -> Output:
        output = adapter_calls.register(self.rolling_batch, self.adapter_registry, inputs, done)
        if messages.HAS_FORMATTERS in output.properties:
            self.input_format_args |= {"tokenizer": self.tokenizer, "model_config": self.model_config}
        return output

    def _load_with(self, class_name: str) -> Any:
        import transformers

        kind = getattr(transformers, class_name)
        return kind.from_pretrained(self._folder, trust_remote_code=self.hf_configs.trust_remote_code)

    def _load_pipeline(self, task: str) -> None:
        report_progress(f"Loading a transformers pipeline for {task}")
        from djl_python.builtin.pipelines import load_pipeline

        self.hf_pipeline = load_pipeline(self._folder, task, self.hf_configs)

    def _ask_pipeline(self, item: Input, task: str) -> Item:
        """Beside the engine, on a thread. The pipeline has a second copy of the weights, loaded on first use."""
        from djl_python.builtin.pipelines import answer_as_item, load_pipeline

        parsed = parse_input_with_formatter(item, **self.input_format_args | {"rolling_batch": None})
        with self._pipeline_lock:
            if not self.hf_pipeline:
                self.hf_pipeline = load_pipeline(self._folder, task, self.hf_configs)
            return answer_as_item(self.hf_pipeline, self.hf_configs, parsed)

    def _call_parse_input(self, input_item: Input, **_: Any) -> TextInput:
        takes_more = len(inspect.signature(self.parse_input).parameters) > 1
        extra = (self.tokenizer, self.hf_configs.output_formatter) if takes_more else ()
        prompts, _sizes, parameters, errors = self.parse_input(input_item, *extra)[:4]
        if errors:
            raise ValueError(next(iter(errors.values())).removeprefix(PARSE_FAILURE))
        return TextInput(input_text=prompts[0] if len(prompts) == 1 else prompts, parameters=dict(parameters[0]))


def _locate(model_dir: Path, options: Options) -> Path:
    announce_model(folder := locate_model(model_dir, options), model_dir, options)
    return folder


def _honour_or_refuse(properties: dict[str, Any]) -> None:
    for finding in review_options(properties):
        if finding.level == "error":
            raise LoadError(finding.text)
        finding.log()


_OWN_PARSE_INPUT = HuggingFaceService.parse_input  # handlers replace it on the class too
_service = HuggingFaceService()


def handle(inputs: Input) -> Output:
    if not _service.initialized:
        _service.initialize(_with_mode_chosen(inputs.get_properties()))
        _service.add_encoder_to_pipeline(inputs.get_properties())
    return _describe() if inputs.is_empty() else _service.inference(inputs)


def _with_mode_chosen(properties: dict[str, Any]) -> dict[str, Any]:
    """Settle `rolling_batch` by the model's task. The model is located once, here."""
    options = Options.parse({key: value for key, value in properties.items() if not callable(value)}, "option.")
    if get_rolling_batch_class_from_str(options.rolling_batch or "auto") is not EngineRollingBatch:
        return properties
    if any(finding.level == "error" for finding in review_options(properties)):
        return properties  # `initialize` refuses it, with no download first
    folder = _locate(Path(properties["model_dir"]), options)
    rolling = options.rolling_batch if options.is_rolling else "auto"
    is_rolled = tasks.uses_engine(options, Checkpoint(folder), Path(properties["model_dir"]))
    _service.was_asked_to_roll = options.is_rolling or options.async_mode
    mode = {"rolling_batch": rolling if is_rolled else "disable", "async_replies": options.gives_async_replies}
    return properties | mode | {"model_id": str(folder)}


def _describe() -> Output:
    """The warm-up call's output: how to call this handler, and what the frontend needs to make typed requests."""
    backend, output = _service.rolling_batch, Output()
    output.add_property("rolling_batch", "true" if backend else "false")
    if not _service.has_engine:
        ROLLSERVE_CAPABILITIES.clear()
        if not (encoder := _service.encoder):
            return output
        ROLLSERVE_CAPABILITIES.add(TAKES_ENCODINGS)
        output.add_property(MODEL_FOLDER, str(encoder.folder))
        return output.add(encoder.info.model_dump(), "encoder_info").add(encoder.tokenizer.definition, "tokenizer")
    output.add_property(MODEL_FOLDER, str(Checkpoint(backend.folder).source))
    if backend.speech:
        return output.add(backend.speech.info.model_dump(), SPEECH_INFO)
    return output.add(backend.info.model_dump(), "model_info").add(backend.generator.tokenizer.definition, "tokenizer")


def register_adapter(inputs: Input) -> Output:
    return _service.register_adapter(inputs)


def update_adapter(inputs: Input) -> Output:
    return _service.update_adapter(inputs)


def unregister_adapter(inputs: Input) -> Output:
    return _service.unregister_adapter(inputs)
