"""An encoder with its tokenizer and its head, as its folder describes them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from djl_python.engine.encoders.head import Head, read_sentence_head
from djl_python.engine.encoders.kernel_encoder import KernelEncoder
from djl_python.engine.encoders.models import pack_encoder
from djl_python.engine.encoders.onnx_encoder import OnnxEncoder
from djl_python.engine.encoders.refusals import BadWeights, refuse_missing_weights, tensor_names
from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.models.bert import first_position
from djl_python.engine.runners.choice import device_for_others
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import is_abandoned, report_progress
from djl_python.serving.loading import load_tokenizer
from protocol.config.settings import EncoderOptions, Options
from protocol.errors import LoadError
from protocol.system.resources import cpu_share
from protocol.wire.encoder_info import EncoderInfo
from protocol.wire.encoding import EncoderInput, EncodingRequest, split_by_tokens

logger = logging.getLogger(__name__)

_LENGTH_WHERE_UNLIMITED = 512
_MOST_TOKENS_IN_A_PASS = 2**14  # more gain nothing, and the kernels' buffers are made for the most


class Abandoned(Exception):
    """The client has left, so the remaining passes were not run."""


class EncoderRunner(Protocol):
    name: str
    classifier: Head

    def run(self, inputs: list[EncoderInput]) -> list[Floats]: ...


class Encoder:
    def __init__(
        self, folder: Path, options: Options, own: EncoderOptions, classifies: bool, model: Any = None
    ) -> None:
        """`model` is transformers', if one is loaded anyway."""
        checkpoint = Checkpoint(folder)
        config = checkpoint.config.get("text_config") or checkpoint.config
        self.folder = folder
        self.tokenizer = load_tokenizer(folder, options.trust_remote_code)
        if classifies and model is not None:
            refuse_missing_weights(checkpoint, _missing_from_head(checkpoint, model))
        sentence_config = checkpoint.read_json("sentence_bert_config.json")
        longest = _longest_input(checkpoint, options, sentence_config.get("max_seq_length"))
        self._pass_tokens = min(own.max_batch_tokens, _MOST_TOKENS_IN_A_PASS)
        self._runner = _load_runner(checkpoint, options, classifies, model, self._pass_tokens, longest)
        pooling = own.pooling, "mean" if options.has_jvm_engine else "cls"
        self._head = self._runner.classifier if classifies else read_sentence_head(checkpoint, *pooling)
        report_progress("Warming up (the first start compiles kernels for this CPU)")
        vocab_size = config.get("vocab_size") or self.tokenizer.vocab_size
        ids = [token % vocab_size for token in self.tokenizer.encode("a")] or [0]
        (states,) = self._runner.run([EncoderInput(ids, [0] * len(ids))])
        if not np.isfinite(row := self._head(states, 0)).all():
            raise BadWeights(f"The weights in {folder} give an output that is not finite")
        width = len(row)

        saved = checkpoint.read_json("config_sentence_transformers.json")
        prompts = saved.get("prompts") or {}
        if prompts.get(default := saved.get("default_prompt_name")):
            logger.warning(
                "The folder's default prompt %r applies only where a request's prompt_name names it", default
            )
        described = {
            "kind": "embedding" if not classifies else "reranker" if width == 1 else "classifier",
            "width": width,
            "token_width": 0 if classifies else states.shape[1],
            "max_model_len": longest,
            "vocab_size": vocab_size,
            "pooling": "+".join(self._head.poolings),
            "labels": [(config.get("id2label") or {}).get(str(at), f"LABEL_{at}") for at in range(width * classifies)],
            "prompts": {name: prompt or "" for name, prompt in prompts.items()},
            "pools_prompt": self._head.pools_prompt,
            "lowers_case": bool(sentence_config.get("do_lower_case")),
            "batches_raw_calls": model is None,
            "flattens": options.has_jvm_engine,
        }
        self.info = EncoderInfo.model_validate(own.model_dump() | options.request_limits() | described)
        logger.info(
            "Encoder: %s; %s; inputs of up to %d tokens", self._runner.name, self.info.kind, self.info.max_model_len
        )

    def encode(self, requests: list[EncodingRequest]) -> list[Floats]:
        """A matrix for each request. Requests share passes, and no row depends on its neighbours."""
        rows = self._rows(requests)
        matrices = []
        for request in requests:
            matrix = np.vstack([next(rows)[..., : request.dimensions] for _ in request.inputs])
            norms = np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12) if request.normalize else 1
            matrices.append(matrix / norms)
        return matrices

    def _rows(self, requests: list[EncodingRequest]) -> Iterator[Floats]:
        """For each input its row, or those of its tokens."""
        inputs = [each for request in requests for each in request.inputs]
        pools = (request.pools for request in requests for _ in request.inputs)
        for some in split_by_tokens(inputs, self._pass_tokens):
            yield from [
                self._head(states, each.unpooled) if next(pools) else states.copy()
                for states, each in zip(self._runner.run(some), some, strict=True)
            ]
            if len(some) < len(inputs):
                report_progress()
                if is_abandoned():
                    raise Abandoned


def _load_runner(
    checkpoint: Checkpoint, options: Options, classifies: bool, model: Any, pass_tokens: int, longest: int
) -> EncoderRunner:
    threads = options.threads or cpu_share()
    if checkpoint.onnx_file:
        options.forgo_kernels("the weights are an ONNX file")
        return OnnxEncoder(checkpoint.onnx_file, threads)
    if options.allows_kernels:
        try:
            return KernelEncoder(
                pack_encoder(checkpoint, options, classifies, report_progress), threads, pass_tokens, longest
            )
        except Unsupported as reason:
            options.forgo_kernels(reason)
            logger.info("Using transformers, since %s", reason)
    report_progress("Loading the model with transformers")
    from djl_python.engine.encoders.torch_encoder import TorchEncoder  # torch takes seconds to load

    return (
        TorchEncoder(model, classifies)
        if model
        else TorchEncoder.load_embedder(checkpoint, threads, options.trust_remote_code, device_for_others(options))
    )


def _missing_from_head(checkpoint: Checkpoint, model: Any) -> list[str]:
    """transformers makes up the weights that a classifier's file lacks, as when the file is a base model's."""
    if not (stored := set(tensor_names(checkpoint))):
        return []
    body = f"{model.base_model_prefix}."
    wanted = (name for name, _ in model.named_parameters() if not name.startswith(body) or ".pooler." in name)
    # Old files have other names for the weights of norms.
    return [name for name in wanted if not {name, name.removeprefix(body)} & stored and "norm" not in name.lower()]


def _longest_input(checkpoint: Checkpoint, options: Options, as_trained: int | None) -> int:
    config = checkpoint.config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or _LENGTH_WHERE_UNLIMITED
    most: int = positions - first_position(config)
    if (options.max_model_len or 0) > most:
        raise LoadError(f"option.max_model_len is {options.max_model_len}, but the model takes {most} tokens")
    preferred = (
        options.max_model_len or as_trained or checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    )
    return min(int(preferred or most), most)
