"""Which task a model is for, and whether the built-in handler rolls it or gives it to a pipeline."""

import logging
from pathlib import Path

from djl_python.engine.encoders.refusals import refuse_misread_folder, refuse_relative_positions
from djl_python.engine.errors import Unsupported
from djl_python.engine.models.families import describe
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.compatibility import OUR_ENTRY_POINTS
from protocol.config.settings import QUANTIZED_BY, ROUNDINGS, Options
from protocol.errors import LoadError

logger = logging.getLogger(__name__)

GENERATION, SEQUENCE_TO_SEQUENCE = "text-generation", "text2text-generation"
SPEECH, QUESTIONS = "automatic-speech-recognition", "question-answering"
SUMMARIZATION, TRANSLATION, RERANKING = "summarization", "translation", "reranking"
EMBEDDING, CLASSIFICATION, FEATURES = "text-embedding", "text-classification", "feature-extraction"

_CLASSIFYING = CLASSIFICATION, RERANKING, "sentiment-analysis", "zero-shot-classification"
_TASK_BY_ENDING = {
    "ForCausalLM": GENERATION,
    "LMHeadModel": GENERATION,
    "WhisperForConditionalGeneration": SPEECH,
    "ForCTC": SPEECH,
    "ForConditionalGeneration": SEQUENCE_TO_SEQUENCE,
    "ForSequenceClassification": CLASSIFICATION,
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": QUESTIONS,
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "Model": FEATURES,
}


def choose_task(options: Options, checkpoint: Checkpoint) -> str:
    task = _find_task(options, checkpoint)
    refuse_relative_positions(checkpoint)
    if task in (EMBEDDING, FEATURES, *_CLASSIFYING, None):
        refuse_misread_folder(checkpoint, task in _CLASSIFYING)
    if task is None:
        raise LoadError(f"The task of a {checkpoint.config['architectures'][0]} is not known; set option.task")
    return task


def _find_task(options: Options, checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    architecture = (config.get("architectures") or ["ForCausalLM"])[0]
    task = next((task for ending, task in _TASK_BY_ENDING.items() if architecture.endswith(ending)), None)
    if options.has_jvm_engine:
        return _find_jvm_task(options, checkpoint, task)
    if options.reranks and options.task in (None, EMBEDDING, "text_embedding") and task == CLASSIFICATION:
        return task
    if options.task:
        is_embedding = options.task == "sentence-similarity" or (options.task == FEATURES and options.async_mode)
        return EMBEDDING if is_embedding or options.task == "text_embedding" else options.task
    if task != CLASSIFICATION and (checkpoint.folder / "modules.json").is_file():  # saved by sentence-transformers
        return EMBEDDING
    return GENERATION if task == SEQUENCE_TO_SEQUENCE and not config.get("is_encoder_decoder") else task


def _find_jvm_task(options: Options, checkpoint: Checkpoint, by_architecture: str | None) -> str:
    """Any other needs one of DJL's translators, which are Java."""
    named = (options.task or "").replace("_", "-")
    has_one_label = by_architecture == CLASSIFICATION and len(checkpoint.config.get("id2label") or ()) == 1
    if options.reranks or has_one_label:
        return RERANKING if checkpoint.onnx_file else CLASSIFICATION
    is_embedder = by_architecture in (FEATURES, "fill-mask") or (checkpoint.folder / "modules.json").is_file()
    if named in (EMBEDDING, FEATURES, "sentence-similarity") or (not named and (is_embedder or not checkpoint.config)):
        return EMBEDDING
    problem = f"engine={options.engine} serves only embedders and rerankers, and this model is for"
    raise LoadError(f"{problem} {named or by_architecture or 'another task'}; set engine=Python")


def uses_engine(options: Options, checkpoint: Checkpoint, model_dir: Path) -> bool:
    """Text generation rolls, unless the file asks for DJL's plain or streaming calls. So does a model with an encoder
    that the kernels cover, unless users' code may expect those calls."""
    task, has_encoder = choose_task(options, checkpoint), checkpoint.config.get("is_encoder_decoder")
    if task not in ((GENERATION, SEQUENCE_TO_SEQUENCE, SPEECH) if has_encoder else (GENERATION,)):
        return False
    if has_encoder and not _is_covered(options, checkpoint):
        return False
    if options.async_mode or options.is_rolling:
        return True
    is_customised = has_encoder and (options.entry_point not in OUR_ENTRY_POINTS or (model_dir / "model.py").exists())
    return options.rolling_batch is None and options.enable_streaming == "false" and not is_customised


def _is_covered(options: Options, checkpoint: Checkpoint) -> bool:
    """Only the kernels have an encoder beside the engine. `rollserve check` may have fetched no weights."""
    try:
        describe(checkpoint.config, options)
    except Unsupported as reason:
        logger.info("A transformers pipeline serves this model, since %s", reason)
        return False
    return options.allows_kernels and bool(checkpoint.tensors or not any(checkpoint.folder.glob("*.bin")))


def refuse_engine_options(options: Options, checkpoint: Checkpoint, has_adapters: bool) -> None:
    """For a model that does not use the engine."""
    if checkpoint.gguf_parts:
        raise LoadError("A GGUF file is served only for text generation in a rolling batch (option.rolling_batch=auto)")
    is_encoder = choose_task(options, checkpoint) in (EMBEDDING, CLASSIFICATION, FEATURES) and not checkpoint.onnx_file
    quantizes = (options.quantize or "").lower() in {*ROUNDINGS, *QUANTIZED_BY} - ({"int8"} if is_encoder else set())
    if name := f"option.quantize={options.quantize}" if quantizes else "option.enable_lora" * has_adapters:
        instead = ". An encoder takes int8" * (is_encoder and quantizes)
        raise LoadError(f"{name} cannot be honoured: it is for text generation in a rolling batch{instead}")
