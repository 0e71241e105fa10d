"""Folders that would load as a plain embedder or classifier, and give numbers that are not the model's.

No weights are read, so `rollserve check` refuses them too.
"""

import pickletools
import re
import zipfile
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

from djl_python.engine.weights.checkpoint import Checkpoint, read_json
from protocol.errors import LoadError

_SPARSE_MODULES = {"MLMTransformer", "SpladePooling", "SparseStaticEmbedding", "SparseAutoEncoder"}
_HEADS = re.compile(r"classif|score|logits_proj|sequence_summary|final_layer\.")  # as transformers names them
_EMBEDDER_MODULES = re.compile(r"Transformer( Pooling( Dense)*)?( Normalize)*")


class BadWeights(LoadError):
    """No route can serve the model, not even by a pipeline."""


def refuse_misread_folder(checkpoint: Checkpoint, classifies: bool) -> None:
    saved = checkpoint.read_json("config_sentence_transformers.json")
    types = [str(module.get("type")) for module in read_json(list, checkpoint.folder / "modules.json")]
    kinds = [each.rpartition(".")[2] for each in types]

    if sign := _sign_of_colbert(checkpoint, saved, types):
        what = f"is a ColBERT model ({sign}). Late interaction, with a vector for each token, is not supported"
    elif saved.get("model_type") == "SparseEncoder" or _SPARSE_MODULES.intersection(kinds):
        what = "is a sparse encoder, such as SPLADE. Only dense vectors are supported"
    elif saved.get("model_type") == "CrossEncoder" and not (classifies and len(kinds) <= 1):
        what = "is a CrossEncoder that scores with modules of its own. Only sequence classifiers can rerank"
    elif classifies and _lacks_head(checkpoint):
        what = "has no weights for a classifier's head, so its scores would be random"
    elif classifies:
        return
    elif kinds and not _EMBEDDER_MODULES.fullmatch(" ".join(kinds)):
        what = f"has the modules {', '.join(kinds)}. The supported order is Transformer, Pooling, Dense, Normalize"
    elif setting := _ignored_setting(checkpoint.read_json("sentence_bert_config.json")):
        what = f"has {setting} in sentence_bert_config.json, which is not supported"
    else:
        return
    raise LoadError(f"{checkpoint.folder} {what}")


def refuse_relative_positions(checkpoint: Checkpoint) -> None:
    """For any task. The BERT family of transformers 5 loads such a model as if its positions were absolute."""
    kind = str(checkpoint.config.get("position_embedding_type"))
    if kind.startswith("relative_key") and not checkpoint.config.get("auto_map"):
        raise LoadError(
            f"{checkpoint.folder} has position_embedding_type={kind}, which transformers no longer supports"
        )


def refuse_missing_weights(checkpoint: Checkpoint, missing: Collection[str]) -> None:
    if missing:
        names = ", ".join(sorted(missing)[:4]) + (", ..." if len(missing) > 4 else "")
        raise BadWeights(f"{checkpoint.folder} has no weights for {names}, so they would be random")


def tensor_names(checkpoint: Checkpoint) -> Collection[str]:
    """Empty if the weights are not downloaded, or are in torch's oldest format."""
    for name in (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ):
        if not (path := checkpoint.folder / name).is_file():
            continue
        if path.suffix == ".json":
            return set(checkpoint.read_json(name).get("weight_map", ()))
        if path.suffix == ".safetensors":
            return checkpoint.tensors
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # the names are among the pickle's strings, which need no unpickling
                pickles = [archive.read(entry) for entry in archive.namelist() if PurePath(entry).name == "data.pkl"]
            return {value for each in pickles for _, value, _ in pickletools.genops(each) if isinstance(value, str)}
    return ()


def _sign_of_colbert(checkpoint: Checkpoint, saved: dict[str, Any], types: list[str]) -> str | None:
    config = checkpoint.config
    names = [*(config.get("architectures") or ()), config.get("model_type"), saved.get("model_type"), *types]
    if named := [name for name in names if re.search(r"colbert|^pylate\.|multivector", str(name), re.IGNORECASE)]:
        return f"it names {named[0]}"
    if str(saved.get("similarity_fn_name")).lower() == "maxsim" or {"query_length", "document_length"} <= saved.keys():
        return "config_sentence_transformers.json has PyLate's settings"
    if (checkpoint.folder / "artifact.metadata").is_file():
        return "it has an artifact.metadata"
    if any(each.endswith("Dense") for each in types) and not any(each.endswith("Pooling") for each in types):
        return "modules.json has a Dense module and no Pooling"
    if not config.get("auto_map") and "linear.weight" in tensor_names(checkpoint):
        return "its weights have the projection linear.weight"
    return None


def _lacks_head(checkpoint: Checkpoint) -> bool:
    names = () if checkpoint.config.get("auto_map") else tensor_names(checkpoint)
    return bool(names) and not any(map(_HEADS.search, names))


def _ignored_setting(config: dict[str, Any]) -> str | None:
    """One by which sentence-transformers computes something other than the last states of the model as it is saved."""
    text = (config.get("modality_config") or {}).get("text") or {}
    for key, value, usual in (
        ("transformer_task", config.get("transformer_task"), "feature-extraction"),
        ("method", text.get("method"), "forward"),
        ("method_output_name", text.get("method_output_name"), "last_hidden_state"),
    ):
        if value not in (None, usual):
            return f"{key}={value}"
    overrides = (key for key in ("config_args", "config_kwargs") if set(config.get(key) or ()) - {"trust_remote_code"})
    return next(overrides, None)
