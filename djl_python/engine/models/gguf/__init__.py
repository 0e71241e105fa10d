"""A GGUF file as the checkpoint that it was made from, so that each family's description serves both."""

import logging
from pathlib import Path
from typing import Any

from djl_python.engine.models.gguf.architectures import ARCHITECTURES, Architecture
from djl_python.engine.models.gguf.metadata import Metadata
from djl_python.engine.models.gguf.names import to_original_names
from djl_python.engine.weights.checkpoint import GGUF_KEY
from djl_python.engine.weights.gguf.blocks import WIDENED_TYPES
from djl_python.engine.weights.gguf.header import GgufFile
from djl_python.engine.weights.tensors import Weight
from protocol.errors import LoadError, shorten

logger = logging.getLogger(__name__)


def read_config(file: GgufFile) -> dict[str, Any]:
    """As `config.json` would have it. Raises LoadError."""
    architecture, keys = _open(file)
    config = architecture.config(keys) | {GGUF_KEY: keys.architecture}
    if keys.unread:
        logger.warning("%s has keys that are ignored: %s", file.path.name, shorten(", ".join(keys.unread), 300))
    return config


def read_tensors(parts: list[Path]) -> dict[str, Weight]:
    """Under the names, and in the order of rows, that the family's description expects. Raises LoadError."""
    architecture, keys = _open(file := GgufFile(parts))
    for kind, weights in (+file.widened).items():
        block = WIDENED_TYPES[kind]
        sizes = weights * block.scheme.span_bytes / block.scheme.span / 1e6, weights * block.size / block.weights / 1e6
        message = "Weights of the type %s are widened to 8 bits. Each step reads %.1f MB of them for the file's %.1f MB"
        logger.warning(message, block.name, *sizes)
    tensors = keys.tensors
    for restore in architecture.restorers:
        restore(tensors, keys)
    return to_original_names(tensors, architecture.names(keys))


def _open(file: GgufFile) -> tuple[Architecture, Metadata]:
    name = file.metadata.get("general.architecture")
    if not (isinstance(name, str) and name in ARCHITECTURES):
        raise LoadError(
            f"Cannot serve {file.path}: its architecture is {shorten(repr(name))}. "
            f"Those that are supported are {', '.join(sorted(ARCHITECTURES))}"
        )
    return ARCHITECTURES[name], Metadata(file, name)
