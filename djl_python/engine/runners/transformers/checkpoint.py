"""Load a checkpoint with transformers, and refuse one that it would serve wrongly."""

import math
from typing import Any

import torch
import transformers

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.tensors import NotFinite
from protocol.config.settings import Options
from protocol.errors import LoadError


def load_module(checkpoint: Checkpoint, options: Options, dtype: torch.dtype) -> Any:
    from transformers.models.auto import modeling_auto as auto

    transformers.logging.disable_progress_bar()
    kind = checkpoint.config.get("model_type")
    is_causal = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in checkpoint.config.get(
        "auto_map", {}
    )
    sees = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not is_causal
    loader: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            trust_remote_code=options.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
        _check_complete(model, report)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load {checkpoint.folder}: {str(error).splitlines()[0]}") from None
    return model.requires_grad_(False)


def check_finite(parameters: dict[str, torch.Tensor]) -> None:
    """Raises NotFinite. A trial pass would miss most rows of an embedding, and most experts."""
    for name, weights in parameters.items():
        if weights.is_floating_point() and weights.itemsize > 1 and weights.numel():  # float8 has no aminmax
            least, most = map(float, weights.detach().aminmax())
            if not (math.isfinite(most) and (math.isfinite(least) or name.endswith("bias"))):  # a bias may mask
                raise NotFinite(name)


def _check_complete(model: Any, report: dict[str, Any]) -> None:
    """transformers makes up the weights that it cannot use, and differently in each worker. Only a bias gets zeros."""
    if report["mismatched_keys"]:
        name, saved, wanted = min(report["mismatched_keys"])
        raise ValueError(f"{name} has the shape {list(saved)}, but config.json calls for {list(wanted)}")
    if missing := sorted(
        name for name in text_parameters(model) if name in report["missing_keys"] and not name.endswith(".bias")
    ):
        others = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"it lacks {missing[0]}{others}, which config.json calls for")


def text_parameters(model: Any) -> dict[str, torch.Tensor]:
    """Without those of a vision or audio tower, which the runners never call."""
    parts = (
        [model]
        if model.config.get_text_config() is model.config
        else [model.get_decoder(), model.get_output_embeddings()]
    )
    used = {id(weights) for part in parts if part is not None for weights in part.parameters()}
    return {name: weights for name, weights in model.named_parameters() if id(weights) in used}
