"""The built-in handler's answers to the calls that register, update and unregister an adapter."""

from pathlib import Path
from typing import Any

from djl_python.builtin.engine_rolling_batch import EngineRollingBatch
from djl_python.errors import explain
from djl_python.input_parser import ADAPTER_FORMATTERS
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.rolling_batch.rolling_batch import RollingBatch
from djl_python.worker.handler import load_adapter_formatters
from protocol.errors import LoadError
from protocol.wire.messages import ADAPTER_DIGEST, ADAPTER_TEMPLATE, ADAPTER_TOKENIZER, HAS_FORMATTERS, FilesChanged


def register(backend: RollingBatch | None, registry: dict[str, Any], inputs: Input, done: str) -> Output:
    """An update is a registration under a name that is taken. `done` says which it was."""
    name, src = inputs.get_property("name"), inputs.get_property("src")
    output = Output(message=f"Adapter {inputs.get_property('alias') or name} {done}")
    preloads, pins = _flag(inputs, "preload", True), _flag(inputs, "pin", False)
    try:
        formatters = inputs.properties[ADAPTER_FORMATTERS] = load_adapter_formatters(Path(src).absolute())
    except Exception as error:
        return Output().error(f"The model.py of the adapter {name!r} failed to load. {explain(error)}", 400)
    if formatters:
        output.add_property(HAS_FORMATTERS, "true")
    if isinstance(backend, EngineRollingBatch):
        try:
            adapter = backend.adapters.register(
                name, Path(src).absolute(), preloads, pins, inputs.get_property(ADAPTER_DIGEST)
            )
        except (LoadError, OSError) as error:
            status = (
                error.status if isinstance(error, LoadError) and error.status in (404, FilesChanged.status) else 400
            )
            return Output().error(f"The adapter {name!r} cannot be served: {error}", status)
        output.add(adapter.chat_template.model_dump(), ADAPTER_TEMPLATE)
        output.add_property(ADAPTER_DIGEST, adapter.digest)
        if adapter.has_own_tokenizer:
            output.add_property(ADAPTER_TOKENIZER, str(adapter.folder))
    elif backend:
        backend.add_lora(name, src)
        if pins:
            backend.pin_lora(name)
    else:
        return Output().error("LoRA adapters need the rolling batch", 400)
    registry[name] = inputs
    return output


def unregister(backend: RollingBatch | None, registry: dict[str, Any], inputs: Input) -> Output:
    name = inputs.get_property("name")
    if registry.pop(name, None) is not None and backend:
        backend.remove_lora(name)
    return Output(message=f"Adapter {inputs.get_property('alias') or name} unregistered")


def _flag(inputs: Input, key: str, default: bool) -> bool:
    return inputs.get_as_string(key).lower() == "true" if inputs.contains_key(key) else default
