"""Polling, loading on request, workflows, KServe's routes and gRPC, on one server with small handlers."""

import json
import re
import time

import grpc
import pytest
import yaml

from frontend.config.model import ModelSource
from frontend.config.workflow import read_workflow
from tests.support import HANDLERS, Server, in_parallel, wait_until, write_model

KEY, OTHER_KEY = {"authorization": "Bearer one"}, {"authorization": "Bearer two"}
LATER = {"x-synchronous": "false"}

TENSORS = """
    from djl_python import Output

    def handle(inputs):
        if inputs.is_empty():
            return None
        arrays = inputs.get_data()
        if not arrays[0].size:
            raise ValueError("nothing to double")
        return Output().add_as_numpy([arrays[0] + arrays[0], *arrays[1:]])
"""
STEP = """
    import json, time
    from djl_python import Output

    def handle(inputs):
        global role
        if inputs.is_empty():
            role = inputs.get_property("role")
            return None
        if role == "split":
            return Output().add(inputs.get_as_string().upper(), "upper").add("-", "dash").add_property("x-from", role)
        if role == "join":
            entries = {key: value.decode() for key, value in inputs.get_content()}
            return Output().add_stream_content(iter([json.dumps(entries), "!"]), None)
        if (text := inputs.get_as_string("upper")) == "BAD":
            return Output().error("a bad word", 422)
        time.sleep(0.5 * (text == "SLOW"))
        return Output().add(text + inputs.get_as_string("dash") + inputs.get_property("x-from"))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    write_model(store / "tensors", TENSORS)
    write_model(store / "step", STEP)
    write_model(store / "broken", "raise RuntimeError('no weights')")
    models = {role: {"modelUrl": "step", "options": {"role": role}} for role in ("split", "mark", "join")}
    calls = {"parts": ["split", "in"], "marked": ["id", ["mark", "parts"]], "out": ["join", "marked", "in"]}
    text = yaml.safe_dump({"name": "flow", "version": 2, "queueSize": 7, "models": models, "workflow": calls})
    (store / "flow.yml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", " \r\n").encode())
    return store


@pytest.fixture(scope="module")
def server(store):
    settings = {"model_url_pattern": f"{store}/.*", "response_store_size": 2**16, "grpc_address": "127.0.0.1:0"}
    models = HANDLERS / "plain", store / "tensors", store / "flow.yml"
    with Server(*models, "--api-key", "one,two", settings=settings) as server:
        server.http.headers.update(KEY)
        yield server


def poll(server, token, **headers):
    return server.http.get("/predictions/plain", headers={"x-starting-token": token} | headers)


def start(server, body, path="/predictions/plain"):
    reply = server.http.post(path, json=body, headers=LATER)
    assert (reply.status_code, reply.content) == (200, b"")
    return reply.headers["x-next-token"]


def test_a_polled_stream_comes_in_pieces_and_only_to_its_key(server):
    token, pieces = start(server, "stream"), []
    assert poll(server, token, **OTHER_KEY).status_code == 400
    assert "x-max-items" in poll(server, token, **{"x-max-items": "few"}).text
    while (reply := poll(server, token, **{"x-max-items": "1"})).headers.get("x-next-token"):
        pieces.append(reply.text)
    whole = server.http.post("/predictions/plain", json="stream").text
    assert [each for each in [*pieces, reply.text] if each] == whole.splitlines(keepends=True)
    assert "Invalid x-starting-token" in poll(server, token).json()["message"]


def test_polling_through_sagemakers_header(server):
    def call(attributes):
        headers = {"X-Amzn-SageMaker-Custom-Attributes": attributes}
        return server.http.post("/models/plain/invoke", json={"busy": 0.3}, headers=headers)

    attribute = call("x-synchronous=false").headers["x-amzn-sagemaker-custom-attributes"]
    again = attribute.replace("x-next-token", "x-starting-token")
    assert call(again).status_code == 202
    reply = wait_until(lambda: (reply := call(again)).status_code != 202 and reply)
    assert (reply.status_code, "properties" in reply.json(), "x-next-token" in reply.headers) == (201, True, False)


def test_a_poll_gets_the_failure(server):
    token = start(server, "raise")
    reply = wait_until(lambda: (reply := poll(server, token)).status_code != 202 and reply)
    assert (reply.status_code, reply.json()["error"]) == (424, "boom")


def test_a_reply_that_nobody_fetches_is_dropped_and_cancelled_at_the_limit(server):
    endless = start(server, "endless stream")
    tokens = [start(server, "nothing") for _ in range(8)]
    assert poll(server, endless).status_code == 400
    assert wait_until(lambda: (status := poll(server, tokens[-1]).status_code) != 202 and status) == 204


def test_a_model_loads_on_its_first_request(server, store):
    def call(name, url):
        return server.http.post(f"/predictions/{name}", content="a", params={"model_url": url})

    replies = in_parallel(lambda _: call("late", str(store / "tensors")), range(3))
    assert {reply.status_code for reply in replies} == {424}  # the handler's own answer to a text
    assert server.log.count("serves late") == 1
    for url in (str(HANDLERS / "plain"), f"{store}/../{store.name}/tensors", f"{store}/%2e%2e/{store.name}/tensors"):
        assert "Permission denied" in call("other", url).json()["message"]
    assert "model_url" in server.http.post("/predictions/other").json()["message"]
    assert call("a b", str(store / "tensors")).status_code == 400
    assert "no weights" in call("other", str(store / "broken")).text
    wait_until(lambda: server.http.get("/models/other").status_code == 404)


def test_a_workflow_passes_entries_and_headers_on_and_streams_its_end(server):
    for path in ("/predictions/flow", "/predictions/flow/2", "/invocations?model_name=flow"):
        text = server.http.post(path, content="hi", headers={"content-type": "text/plain"}).text
        assert text.startswith('{"marked": "HI-split", "in": "hi"}') and text.endswith("!")
    refused = server.http.post("/predictions/flow", content="bad", headers={"content-type": "text/plain"})
    assert (refused.status_code, refused.json()["error"]) == (422, "a bad word")
    token = start(server, "hi", "/predictions/flow")
    assert "HI" in wait_until(lambda: poll(server, token).text)
    (described,) = server.http.get("/workflows/flow").json()
    assert [(each["modelName"], each["queueSize"]) for each in described["models"]] == [
        (f"flow.{role}", 7) for role in ("join", "mark", "split")
    ]
    assert {"workflowName": "flow", "version": "2"} in server.http.get("/workflows").json()["workflows"]
    assert server.http.delete("/models/flow.mark").status_code == 409


def test_a_workflow_stops_when_its_client_leaves(server):
    def finished():
        return sum(
            count
            for (name, *labels), count in server.metrics().items()
            if name == "RequestLatency_count" and "flow.join" in labels
        )

    before = finished()
    with pytest.raises(Exception, match="timed out"):
        server.http.post("/predictions/flow", content="slow", headers={"content-type": "text/plain"}, timeout=0.2)
    time.sleep(0.5)
    assert server.http.post("/predictions/flow", json="a").is_success
    assert finished() == before + 1


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"workflow": {"out": ["m", "a"], "a": ["m", "out"]}}, "has a cycle"),
        ({"workflow": {"out": ["m", "a"]}}, "uses 'a'"),
        ({"workflow": {"out": ["other", "in"]}}, "'other' is not one of its models"),
        ({"workflow": {"a": ["m", "in"]}}, "must define out"),
        ({"workflow": {"out": ["m", 1]}}, "must be a list"),
        ({"functions": {"f": "com.example.F"}}, "Java"),
        ({"models": {"m": "tensors", "n": "broken"}, "workflow": {"out": ["m", "in"]}}, "no weights"),
        ({"models": []}, "models"),
    ],
)
def test_a_bad_workflow_leaves_nothing_behind(server, store, definition, cause):
    (store / "bad.json").write_text(json.dumps({"models": {"m": "tensors"}} | definition))
    assert cause in server.http.post("/workflows", params={"url": str(store / "bad.json")}).json()["message"]
    assert "bad" not in server.http.get("/models").text.replace(str(store), "")


@pytest.mark.parametrize("name", ["w.json", "w.yml"])
def test_a_version_is_not_read_as_a_number(tmp_path, name):
    (tmp_path / name).write_text('{"version": 1.10, "models": {"m": "folder"}}')
    assert read_workflow(tmp_path / name, ModelSource(name, "w")).source.version == "1.10"


def tensor(datatype, shape, data):
    return {"name": "x", "datatype": datatype, "shape": shape, "data": data}


def test_kserve(server):
    inputs = [tensor("FP32", [2, 2], [[1, 2], [3, 4.5]]), tensor("BOOL", [1], [True]), tensor("UINT64", [], [2**63])]
    reply = server.http.post("/v2/models/tensors/infer", json={"id": "7", "inputs": inputs}).json()
    expected = [tensor("FP32", [2, 2], [2, 4, 6, 9]), *inputs[1:]]
    outputs = [each | {"name": f"output_{index}"} for index, each in enumerate(expected)]
    assert reply == {"model_name": "tensors", "id": "7", "outputs": outputs}
    named = server.http.post("/v2/models/tensors/infer", json={"inputs": inputs, "outputs": [{"name": "y"}]}).json()
    assert named["outputs"] == [expected[0] | {"name": "y"}]
    for path in ("", "/health/live", "/health/ready", "/models/tensors/ready", "/models/flow/versions/2/ready"):
        assert server.http.get(f"/v2{path}").status_code == 200
    assert server.http.get("/v2/models/flow/version/2").json()["versions"] == ["2"]
    missing = server.http.get("/v2/models/none/ready")
    assert (missing.status_code, list(missing.json())) == (404, ["error"])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (tensor("FP32", [3], [1, 2]), "inputs.0.data"),
        (tensor("FP32", [2, 2], [[1], [2, 3, 4]]), "inputs.0.data"),
        (tensor("INT8", [1], [300]), "does not fit"),
        (tensor("FP16", [1], [1e9]), "does not fit"),
        (tensor("INT32", [1], [1.5]), "inputs.0.data"),
        (tensor("BYTES", [1], ["a"]), "inputs.0.datatype"),
        (tensor("FP32", [-1], [1]), "inputs.0.shape"),
        (tensor("FP32", [0], []), "nothing to double"),
    ],
)
def test_kserve_names_what_is_wrong(server, given, cause):
    reply = server.http.post("/v2/models/tensors/infer", json={"inputs": [given]})
    assert (reply.status_code, cause in reply.json()["error"]) == (400, True)


PROTO = """syntax = "proto3";
package ai.djl.serving.grpc.proto;
message Nothing {}
message Ask {
  string model_name = 1; optional string model_version = 2; map<string, bytes> headers = 4; bytes input = 5;
}
message Part { int32 code = 1; map<string, bytes> headers = 2; bytes output = 3; }
message Health { int32 code = 1; map<string, string> model_status = 2; }
service Inference { rpc Ping (Nothing) returns (Health); rpc Predict (Ask) returns (stream Part); }
"""


def test_grpc_with_a_generated_client(server, tmp_path, monkeypatch):
    (tmp_path / "djl_client.proto").write_text(PROTO)
    monkeypatch.syspath_prepend(tmp_path)
    messages, services = grpc.protos_and_services("djl_client.proto")
    with grpc.insecure_channel("127.0.0.1:" + re.search(r"gRPC is on port (\d+)", server.log)[1]) as channel:
        stub = services.InferenceStub(channel)

        def predict(body, name="plain", key=KEY):
            ask = messages.Ask(
                model_name=name, headers={"Content-Type": b"application/json"}, input=json.dumps(body).encode()
            )
            return stub.Predict(ask, metadata=list(key.items()))

        health = stub.Ping(messages.Nothing())
        assert (health.code, health.model_status["plain"]) == (200, "Healthy")
        whole = server.http.post("/predictions/plain", json="stream").content
        assert [part.output for part in predict("stream")] == whole.splitlines(keepends=True)
        (part,) = predict("a")
        assert (part.code, "x-note" in part.headers) == (201, True)
        codes = [next(each).code for each in (predict("nothing"), predict("a", key={}), predict("a", "none"))]
        assert codes == [204, 401, 404]
        next(endless := predict("endless stream"))
        endless.cancel()
        assert next(predict("nothing")).code == 204  # the lone worker is free again
