"""Find and import the handler module, and the formatters in `model.py`."""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from djl_python.inputs import Input
from djl_python.worker.import_path import add_model_folder
from protocol.compatibility import ASYNC_HANDLER, BUILT_IN_HANDLER, RETIRED_HANDLERS
from protocol.config.settings import Options
from protocol.errors import LoadError
from protocol.system.resources import visible_gpus
from protocol.wire.messages import HAS_FORMATTERS, IS_CONCURRENT, TAKES_ADAPTERS

logger = logging.getLogger(__name__)

MODEL_PY = "model.py"
RANK_VARIABLE = "ROLLSERVE_RANK"  # set where a handler has a process for each rank
SCRIPT_HANDLER = "djl_python.sklearn_handler"  # for SageMaker's `model_fn`, with which it needs no scikit-learn
_HOOKS = "input_formatter", "output_formatter"


@dataclass(frozen=True)
class Handler:
    module: ModuleType
    function_name: str
    model_dir: Path
    formatters: Mapping[str, Callable[..., Any]]
    hang_timeout: float | None
    device_id: str  # a worker sees only its own GPUs, so this is the first, or its rank's
    has_users_code: bool  # even a `model.py` with no handler or formatter may patch the built-in handler

    def __call__(self, inputs: Input) -> Any:
        # An option that names an output format beats the decorated function, and only the warm-up call has options.
        hooks = {
            key: hook for key, hook in self.formatters.items() if not (inputs.is_empty() and inputs.properties.get(key))
        }
        inputs.function_name = inputs.properties.setdefault("handler", self.function_name).strip()
        inputs.properties |= hooks | {"model_dir": str(self.model_dir), "device_id": self.device_id}
        return getattr(self.module, inputs.function_name)(inputs)

    @property
    def is_async(self) -> bool:
        function = getattr(self.module, self.function_name)
        return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)

    @property
    def capabilities(self) -> list[str]:
        """Read after the warm-up call, which may have changed what the module declares."""
        found = [IS_CONCURRENT] * self.is_async + [HAS_FORMATTERS] * bool(self.formatters)
        found += [TAKES_ADAPTERS] * hasattr(self.module, "register_adapter")
        return sorted([*getattr(self.module, "ROLLSERVE_CAPABILITIES", ()), *found])


def choose_entry_point(options: Options, model_py_names: Collection[str]) -> str:
    """`model_py_names` are the names that `model.py` defines, if there is one."""
    has_handler = options.handler in model_py_names
    if options.entry_point in RETIRED_HANDLERS or (options.entry_point == ASYNC_HANDLER and not has_handler):
        return BUILT_IN_HANDLER
    if options.entry_point in (None, MODEL_PY):
        has_handler = has_handler or ("model_fn" in model_py_names and not options.model_id)
        return MODEL_PY if has_handler or (options.entry_point and not model_py_names) else BUILT_IN_HANDLER
    return options.entry_point


def load_handler(model_dir: Path, options: Options) -> Handler:
    add_model_folder(model_dir)
    model_py = _import_file(model_dir / MODEL_PY) if (model_dir / MODEL_PY).is_file() else None
    entry_point = choose_entry_point(options, vars(model_py) if model_py else ())
    if model_py and model_dir / entry_point == model_dir / MODEL_PY:
        module = model_py
    else:
        module = _import_file(model_dir / entry_point) if entry_point.endswith(".py") else _import_module(entry_point)
    if not hasattr(module, options.handler) and hasattr(module, "model_fn"):
        module = _import_module(SCRIPT_HANDLER)
    if not callable(getattr(module, options.handler, None)):
        where = f"{MODEL_PY} and the built-in handler have" if entry_point == BUILT_IN_HANDLER else f"{entry_point} has"
        raise LoadError(f"{where} no function {options.handler!r} (option.handler)")

    formatters = find_decorated([module, model_py], _HOOKS)
    hooks = "".join(f", {hook} {function.__name__}" for hook, function in formatters.items())
    logger.info("Handler: %s:%s%s", entry_point, options.handler, hooks)
    device_id = os.environ.get(RANK_VARIABLE, "0") if visible_gpus(os.environ) else "-1"
    has_users_code = model_py is not None or entry_point != BUILT_IN_HANDLER
    return Handler(module, options.handler, model_dir, formatters, options.hang_timeout, device_id, has_users_code)


def find_decorated(modules: Iterable[ModuleType | None], hooks: Iterable[str]) -> dict[str, Callable[..., Any]]:
    """By the decorator's name. Of two functions, the later wins."""
    functions = [value for each in modules if each for value in vars(each).values() if inspect.isroutine(value)]
    return {hook: each for hook in hooks for each in functions if getattr(each, f"is_{hook}", False)}


def load_adapter_formatters(folder: Path) -> dict[str, Callable[..., Any]]:
    """A `model.py` that names no formatter is not run, since it may be left over from training."""
    if not (path := folder / MODEL_PY).is_file() or not any(hook.encode() in path.read_bytes() for hook in _HOOKS):
        return {}
    return find_decorated([_run_file(path, f"adapter_{zlib.crc32(bytes(path))}")], _HOOKS)


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # something that the module itself imports
        raise LoadError(f"option.entryPoint: there is no module {name}") from None


def _import_file(path: Path) -> ModuleType:
    # A file named like a module that is in use must not take its place.
    taken = getattr(sys.modules.get(path.stem), "__file__", None)
    is_taken = path.stem in sys.modules and path.name != MODEL_PY and taken != str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # as for SageMaker's `code/inference.py`, which imports what lies beside it
    return _run_file(path, f"handler_{path.stem}" if is_taken else path.stem)


def _run_file(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec):
        raise LoadError(f"option.entryPoint: there is no file {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not from cached bytecode, which misses an edit that keeps the file's size and the second of its last change.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
