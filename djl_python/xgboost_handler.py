"""The handler for XGBoost's models."""

from pathlib import Path
from typing import Any

from djl_python.builtin.tabular import FileFormat, TabularService, load_pickle
from djl_python.inputs import Input
from djl_python.outputs import Output
from protocol.config.settings import TabularOptions


def _load_booster(path: Path, options: TabularOptions) -> Any:
    import xgboost

    return xgboost.Booster(model_file=bytearray(path.read_bytes()))


class XGBoostHandler(TabularService):
    formats = {  # noqa: RUF012
        "json": FileFormat(("json",), _load_booster, is_safe=True),
        "ubj": FileFormat(("ubj",), _load_booster, is_safe=True),
        "pickle": FileFormat(("pkl", "pickle"), load_pickle),
        "xgb": FileFormat(("xgb", "model", "bst"), _load_booster),
    }
    packages = {"xgboost": "xgboost-cpu"}  # noqa: RUF012
    extra = "xgboost"

    def predict(self, rows: Any) -> Any:
        import xgboost

        if isinstance(self.model, xgboost.Booster) and not isinstance(rows, xgboost.DMatrix):
            rows = xgboost.DMatrix(rows, feature_names=None if hasattr(rows, "columns") else self.model.feature_names)
        return self.model.predict(rows)


service = XGBoostHandler()


def handle(inputs: Input) -> Output | None:
    return service.handle(inputs)
