"""Find and import the handler module."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from djl_python.inputs import Input
from protocol.errors import LoadError
from protocol.settings import Options

logger = logging.getLogger(__name__)

BUILT_IN = "djl_python.huggingface"


@dataclass(frozen=True)
class Handler:
    function: Callable[[Input], Any]
    capabilities: list[str]
    properties: dict[str, Any]  # added to every call

    def __call__(self, inputs: Input) -> Any:
        inputs.properties |= self.properties
        inputs.function_name = self.properties["handler"]
        return self.function(inputs)


def load_handler(model_dir: Path, options: Options) -> Handler:
    sys.path.insert(0, str(model_dir))
    entry_point = options.entry_point or ("model.py" if (model_dir / "model.py").is_file() else BUILT_IN)
    module = (
        _import_file(model_dir / entry_point) if entry_point.endswith(".py") else importlib.import_module(entry_point)
    )
    if not hasattr(module, options.handler):
        raise LoadError(f"{entry_point} has no function {options.handler!r}")
    logger.info("Handler: %s:%s", entry_point, options.handler)
    return Handler(
        getattr(module, options.handler),
        sorted(getattr(module, "ROLLSERVE_CAPABILITIES", ())),
        {"handler": options.handler, "model_dir": str(model_dir), "device_id": "-1"},
    )


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if not (path.is_file() and spec and spec.loader):
        raise LoadError(f"option.entryPoint: there is no file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
