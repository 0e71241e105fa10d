"""The handler for scikit-learn's models, and for scripts written as SageMaker's `model_fn`."""

from pathlib import Path
from typing import Any

from djl_python.builtin.tabular import FileFormat, TabularService, load_pickle
from djl_python.inputs import Input
from djl_python.outputs import Output
from protocol.config.settings import TabularOptions
from protocol.errors import LoadError


def _load_skops(path: Path, options: TabularOptions) -> Any:
    import skops.io

    trusted = [name.strip() for name in options.skops_trusted_types.split(",") if name.strip()]
    if unknown := sorted(set(skops.io.get_untrusted_types(file=path)) - set(trusted)):
        listed = ",".join([*trusted, *unknown])
        raise LoadError(f"{path.name} holds other types. If you trust them, set option.skops_trusted_types={listed}")
    return skops.io.load(path, trusted)


def _load_joblib(path: Path, options: TabularOptions) -> Any:
    import joblib

    return joblib.load(path)


class SklearnHandler(TabularService):
    formats = {  # noqa: RUF012
        "skops": FileFormat(("skops",), _load_skops, is_safe=True),
        "joblib": FileFormat(("joblib", "jl"), _load_joblib),
        "pickle": FileFormat(("pkl", "pickle"), load_pickle),
        "cloudpickle": FileFormat(("pkl", "pickle", "cloudpkl"), load_pickle),
    }
    packages = {"sklearn": "scikit-learn", "skops": "skops", "joblib": "joblib"}  # noqa: RUF012
    extra = "sklearn"


service = SklearnHandler()


def handle(inputs: Input) -> Output | None:
    return service.handle(inputs)
