"""Models that map rows of numbers to predictions, with any step replaced by a function of the user's."""

import csv
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from djl_python.encode_decode import decode, encode, media_type_of
from djl_python.errors import explain, status_of
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.utils import join_answers
from djl_python.worker.handler import MODEL_PY, find_decorated
from protocol.config.settings import JsonLimits, TabularOptions
from protocol.errors import InvalidRequest, LoadError, missing_extra, shorten
from protocol.json.schema import parse_json

_JSON, _CSV = "application/json", "text/csv"
_REPLY_TYPES = _JSON, _CSV, "tensor/ndlist", "tensor/npz"
_DECORATORS = "init_handler", "input_formatter", "prediction_handler", "output_formatter"
_SAGEMAKER_FUNCTIONS = "model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn"
_VARIABLES = {
    "model_format": "MODEL_FORMAT",
    "trust_insecure_model_files": "TRUST_INSECURE_MODEL_FILES",
    "skops_trusted_types": "SKLEARN_SKOPS_TRUSTED_TYPES",
    "default_accept": "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT",
}


class FileFormat(NamedTuple):
    suffixes: tuple[str, ...]
    load: Callable[[Path, TabularOptions], Any]
    is_safe: bool = False  # reading it runs no code


def load_pickle(path: Path, options: TabularOptions) -> Any:
    return pickle.loads(path.read_bytes())


class TabularService:
    formats: Mapping[str, FileFormat]  # the first is the default
    packages: Mapping[str, str]  # what installs each module that they import
    extra: str

    def __init__(self) -> None:
        self.initialized = False
        self.model: Any = None

    def initialize(self, properties: dict[str, Any]) -> None:
        variables = {key: os.environ[name] for key, name in _VARIABLES.items() if name in os.environ}
        self._options = TabularOptions.parse(variables | TabularOptions.trim(properties), "option.")
        self._limits = JsonLimits.parse(properties)
        folder = Path(properties["model_dir"])
        self._hooks = _find_hooks(folder / properties.get("entryPoint", MODEL_PY).strip(), folder / MODEL_PY)
        folder /= self._options.model_id or "."
        load = self._hooks.get("init_handler") or self._hooks.get("model_fn")
        self.model = load(str(folder)) if load else self._load_file(folder)
        self.initialized = True

    def inference(self, inputs: Input) -> Output:
        return join_answers(list(map(self._answer_or_fail, inputs.get_batches())), inputs.is_batch())

    def handle(self, inputs: Input) -> Output | None:
        if not self.initialized:
            self.initialize(inputs.get_properties())
        return None if inputs.is_empty() else self.inference(inputs)

    def predict(self, rows: Any) -> Any:
        return self.model.predict(rows) if hasattr(self.model, "predict") else self.model(rows)

    def _load_file(self, folder: Path) -> Any:
        name = self._options.model_format or next(iter(self.formats))
        if not (kind := self.formats.get(name)):
            raise LoadError(f"option.model_format: must be one of {', '.join(self.formats)}, got {name!r}")
        files = [path for suffix in kind.suffixes for path in sorted(folder.glob(f"[!.]*.{suffix}"))]
        if len(files) != 1:
            found = f"has {', '.join(path.name for path in files)}" if files else "has none"
            wanted = " or ".join(f".{suffix}" for suffix in kind.suffixes)
            raise LoadError(f"option.model_format={name} needs one {wanted} file, but {folder} {found}")
        if not (kind.is_safe or self._options.trust_insecure_model_files):
            problem = f"{files[0].name} is in a format that can run code when it is read"
            raise LoadError(f"{problem}. If you trust it, set option.trust_insecure_model_files=true")
        try:
            return kind.load(files[0], self._options)
        except ModuleNotFoundError as error:
            if package := self.packages.get((error.name or "").partition(".")[0]):
                raise LoadError(missing_extra(files[0].name, package, self.extra)) from None
            raise

    def _answer_or_fail(self, item: Input) -> Output:
        try:
            return self._answer(item)
        except Exception as error:
            return Output().error(explain(error), status_of(error))

    def _answer(self, item: Input) -> Output:
        hooks, content_type = self._hooks, item.get_property("Content-Type") or _JSON
        accept = self._choose_reply_type(item.get_property("Accept") or "")
        if transform := hooks.get("transform_fn"):
            return _as_output(transform(self.model, _read_body(item, content_type), content_type, accept), accept)

        if read := hooks.get("input_formatter"):
            rows = _call(read, item, content_type=content_type)
        elif read := hooks.get("input_fn"):
            rows = read(_read_body(item, content_type), content_type)
        else:
            rows = self._read_rows(item, content_type)
        rows = np.atleast_2d(rows) if isinstance(rows, np.ndarray) else rows

        predict = hooks.get("prediction_handler") or hooks.get("predict_fn")
        predictions = predict(rows, self.model) if predict else self.predict(rows)

        if write := hooks.get("output_formatter"):
            return _as_output(_call(write, predictions, accept=accept), None)
        if write := hooks.get("output_fn"):
            return _as_output(write(predictions, accept), accept)
        return _write(predictions, accept)

    def _choose_reply_type(self, accept: str) -> str:
        offered = [media_type_of(each) for each in accept.split(",")]
        is_users = self._hooks.keys() & {"output_formatter", "output_fn", "transform_fn"}
        for each in offered:
            if each in ("", "*/*"):
                return self._options.default_accept
            if is_users or each in _REPLY_TYPES:
                return each
        raise InvalidRequest("Accept", f"must be one of {', '.join(_REPLY_TYPES)}, got {shorten(accept)!r}")

    def _read_rows(self, item: Input, content_type: str) -> Any:
        media_type = media_type_of(content_type)
        if media_type == _CSV:
            return decode(item, media_type, require_csv_headers=False)
        if media_type in ("tensor/ndlist", "tensor/npz", "application/x-npy"):
            return decode(item, media_type)["inputs"][0]
        body = parse_json(item.get_as_bytes(), self._limits)
        if not isinstance(rows := body.get("inputs") if isinstance(body, dict) else body, list) or not rows:
            raise InvalidRequest("inputs", "must be a row of values, or a list of rows")
        # An array of strings would give each the room of the longest.
        values = np.array(rows, object)
        if all(isinstance(value, int | float | None) for value in values.flat):
            return values.astype(float)
        if any(isinstance(value, list) for value in values.flat):
            raise InvalidRequest("inputs", "has rows of different lengths")
        return values if values.ndim > 1 else rows


def _find_hooks(*paths: Path) -> dict[str, Callable[..., Any]]:
    """In the user's files, which the worker has imported. A script with decorators keeps SageMaker's names out."""
    modules = [each for each in list(sys.modules.values()) if _file_of(each) in list(map(str, paths))]
    named = {name: getattr(each, name) for each in modules for name in _SAGEMAKER_FUNCTIONS if hasattr(each, name)}
    return find_decorated(modules, _DECORATORS) or named


def _file_of(module: object) -> object:
    return vars(module).get("__file__") if isinstance(module, ModuleType) else None


def _call(function: Callable[..., Any], value: Any, **offered: str) -> Any:
    """With those keywords that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return function(value, **{name: each for name, each in offered.items() if takes_all or name in parameters})


def _read_body(item: Input, content_type: str) -> str | bytes:
    """SageMaker's containers give text as a string."""
    is_text = (media_type := media_type_of(content_type)).startswith("text/") or "json" in media_type
    return item.get_as_string() if is_text else bytes(item.get_as_bytes())


def _as_output(result: Any, content_type: str | None) -> Output:
    if isinstance(result, Output):
        return result
    if isinstance(result, tuple):
        result, content_type = result
    content_type = content_type or (None if isinstance(result, str | bytes) else _JSON)
    return Output().add(result).add_property("Content-Type", content_type) if content_type else Output().add(result)


def _write(predictions: Any, accept: str) -> Output:
    output = Output().add_property("Content-Type", accept)
    if accept == _JSON:
        return output.add_as_json(
            {"predictions": predictions.tolist() if hasattr(predictions, "tolist") else predictions}
        )
    if accept == _CSV:
        table = np.atleast_1d(predictions)
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(table.reshape(len(table), -1))
        return output.add(text.getvalue().rstrip("\n"))
    encode(output, np.asarray(predictions), accept)
    return output
