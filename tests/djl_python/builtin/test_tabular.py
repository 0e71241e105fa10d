"""scikit-learn's and XGBoost's models, and SageMaker's scripts."""

import json
import pickle
import sys
import textwrap

import joblib
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from djl_python import sklearn_handler, xgboost_handler
from djl_python.test_model import create_json_request, extract_output_as_string
from protocol.errors import LoadError
from tests.support import Server, in_parallel, write_model

ROWS = np.random.default_rng(0).normal(size=(40, 3))
LABELS = (ROWS.sum(1) > 0).astype(int)
CLASSIFIER = LogisticRegression().fit(ROWS, LABELS)
BOOSTER = xgboost.train({"nthread": 1}, xgboost.DMatrix(ROWS, LABELS, feature_names=list("abc")), 3)
SAVERS = {
    "skops": lambda path: skops.io.dump(CLASSIFIER, path / "m.skops"),
    "joblib": lambda path: joblib.dump(CLASSIFIER, path / "m.joblib"),
    "pickle": lambda path: (path / "m.pkl").write_bytes(pickle.dumps(CLASSIFIER)),
    "json": lambda path: BOOSTER.save_model(path / "m.json"),
    "ubj": lambda path: BOOSTER.save_model(path / "m.ubj"),
    "xgb": lambda path: (path / "m.bst").write_bytes(BOOSTER.save_raw()),
}
SCRIPT = """
    import json
    from scale import FACTOR

    def model_fn(model_dir):
        return lambda values: [FACTOR * value for value in values]

    def input_fn(body, content_type):
        return json.loads(body)["values"] if content_type == "application/json" else list(map(int, body.split()))

    def output_fn(prediction, accept):
        return " ".join(map(str, prediction))
"""
DECORATED = """
    from djl_python.input_parser import init_handler, input_formatter, prediction_handler
    from djl_python.output_formatter import output_formatter

    load = init_handler(lambda model_dir, **kwargs: 10)
    read = input_formatter(lambda inputs, **kwargs: inputs.get_as_json())
    predict = prediction_handler(lambda X, model, **kwargs: X * model)
    write = output_formatter(lambda predictions: {"got": predictions})

    def model_fn(model_dir):
        raise AssertionError("decorators win")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("tabular")
    keys = {"batch_size": 4, "max_batch_delay": 20}
    SAVERS["skops"](write_model(root / "sklearn", entryPoint="djl_python.sklearn_handler", keys=keys))
    code = write_model(root / "script", entryPoint="code/inference.py") / "code"
    code.mkdir()
    (code / "inference.py").write_text(textwrap.dedent(SCRIPT))
    (code / "scale.py").write_text("FACTOR = 3")
    write_model(root / "decorated", DECORATED)
    with Server(*root.iterdir()) as server:
        yield server


def test_rows_as_json_csv_and_tensors(server):
    def ask(**request):
        return server.http.post("/predictions/sklearn", **request)

    expected = CLASSIFIER.predict(ROWS[:4]).tolist()
    bodies = [{"inputs": ROWS[:4].tolist()}, ROWS[0].tolist(), {"inputs": [[1, 2, 3], [4]]}, [[1, 2]], {}]
    replies = in_parallel(lambda body: ask(json=body), bodies)
    assert [reply.json() for reply in replies[:2]] == [{"predictions": expected}, {"predictions": expected[:1]}]
    for reply, cause in zip(replies[2:], ("different lengths", "3 features", "inputs"), strict=True):
        assert (reply.status_code, cause in reply.json()["error"]) == (424, True)
    table = "\ufeff" + "".join(", ".join(map(str, row)) + "\r\n" for row in ROWS[:4])
    as_csv = ask(content=table, headers={"content-type": "text/csv", "accept": "text/csv"})
    assert as_csv.text.split("\n") == list(map(str, expected))
    assert "Accept" in ask(json=[1, 2, 3], headers={"accept": "image/png"}).json()["error"]
    tensor = {"name": "x", "shape": [4, 3], "datatype": "FP64", "data": ROWS[:4].tolist()}
    reply = server.http.post("/v2/models/sklearn/infer", json={"inputs": [tensor]})
    assert reply.json()["outputs"][0]["data"] == expected


def test_a_users_functions(server):
    assert server.http.post("/predictions/script", json={"values": [1, 2]}).text == "3 6"
    reply = server.http.post(
        "/predictions/script", content="4 5", headers={"content-type": "text/plain", "accept": "text/plain"}
    )
    assert (reply.text, reply.headers["content-type"]) == ("12 15", "text/plain")
    assert server.http.post("/predictions/decorated", json=4).json() == {"got": 40}


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_and_pickles_only_on_the_operators_word(tmp_path, name):
    is_sklearn = name in ("skops", "joblib", "pickle")
    service = sklearn_handler.SklearnHandler() if is_sklearn else xgboost_handler.XGBoostHandler()
    properties = {"model_dir": str(tmp_path), "model_format": name}
    with pytest.raises(LoadError, match="has none"):
        service.initialize(properties)
    SAVERS[name](tmp_path)
    if name in ("joblib", "pickle", "xgb"):
        with pytest.raises(LoadError, match=r"set option\.trust_insecure_model_files=true"):
            service.initialize(properties)
        properties["trust_insecure_model_files"] = "True "
    service.initialize(properties)
    expected = CLASSIFIER.predict(ROWS) if is_sklearn else BOOSTER.inplace_predict(ROWS, validate_features=False)
    reply = extract_output_as_string(service.inference(create_json_request(ROWS.tolist())))
    assert json.loads(reply) == {"predictions": expected.tolist()}


def test_a_skops_file_loads_only_the_types_that_are_listed(tmp_path):
    skops.io.dump(make_pipeline(FunctionTransformer(textwrap.dedent), CLASSIFIER), tmp_path / "m.skops")
    service = sklearn_handler.SklearnHandler()
    with pytest.raises(LoadError, match=r"option\.skops_trusted_types=textwrap\.dedent"):
        service.initialize({"model_dir": str(tmp_path)})
    service.initialize({"model_dir": str(tmp_path), "skops_trusted_types": "textwrap.dedent, "})
    assert len(service.model) == 2


def test_a_missing_library_gives_its_command(tmp_path, monkeypatch):
    SAVERS["json"](tmp_path)
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(LoadError, match="pip install xgboost-cpu"):
        xgboost_handler.XGBoostHandler().initialize({"model_dir": str(tmp_path)})
