"""transformers leaves the weights that need no conversion mapped from their file."""

from typing import Any


def detach_from_files(module: Any) -> None:
    """Copy them, or a write to the file would change a running model, and a shorter file would crash it."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():  # torch does not own the memory
            tensor.data = tensor.data.clone()
