"""Every route finds a model by the id that `/v1/models` shows, and no field of a management request is lost."""

from urllib.parse import quote

import openai
import pytest

from tests.support import Server, wait_until, write_model

HANDLER = """
    from djl_python import Output

    def handle(inputs):
        global colour
        if inputs.is_empty():
            colour = inputs.get_property("colour")
        return Output().add(colour)

    def register_adapter(inputs):
        return Output()

    update_adapter = unregister_adapter = register_adapter
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(write_model(tmp_path_factory.mktemp("names") / "first", HANDLER, colour="white")) as server:
        yield server


@pytest.fixture
def register(server, tmp_path):
    def register(name, fields=None, **options):
        folder = write_model(tmp_path / name, HANDLER, colour=name, enable_lora="true", **options)
        return server.http.post("/models", json={"url": str(folder), "model_name": name} | (fields or {}))

    yield register
    for model in server.http.get("/models").json()["models"][1:]:
        server.http.delete(f"/models/{model['modelName']}")


def describe(server, name):
    return server.http.get(f"/models/{name}").raise_for_status().json()[0]["models"][0]


@pytest.mark.parametrize("shown", ["acme/red-1.5B", "/opt/ml/red model/adapters"])
def test_every_route_takes_the_id(server, register, shown):
    register("red", {"model_version": "v1"}, served_model_name=shown).raise_for_status()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert client.models.retrieve(shown) == client.models.retrieve("red") == client.models.list().data[1]
    for name in (quote(shown), quote(shown, safe="")):
        assert server.http.get(f"/v1/models/{name}").json()["id"] == shown
        for path in (f"/predictions/{name}", f"/predictions/{name}/v1", f"/models/{name}/invoke"):
            assert server.http.post(path, content="?").text == "red"
        assert describe(server, name)["modelName"] == describe(server, f"{name}/v1")["modelName"] == "red"
        assert server.http.get(f"/models/{name}/v2").json()["message"].endswith("Its versions are v1")
        server.http.put(f"/models/{name}", params={"max_worker": 1}).raise_for_status()

        server.http.post(f"/models/{name}/adapters", params={"name": "tea", "src": "/x"}).raise_for_status()
        assert client.models.retrieve("tea").parent == shown
        server.http.post(f"/models/{name}/adapters/tea/update").raise_for_status()
        server.http.delete(f"/models/{name}/adapters/tea").raise_for_status()
    server.http.post(f"/models/{quote(shown)}/reload").raise_for_status()
    server.http.delete(f"/models/{quote(shown)}").raise_for_status()
    with pytest.raises(openai.NotFoundError, match="This server has first"):
        client.models.retrieve(shown)


def test_an_id_names_only_the_model_that_shows_it(server, register):
    register("red", model_id="acme/base", served_model_name="acme/base/tuned").raise_for_status()
    register("blue", model_id="acme/base").raise_for_status()
    ask = ["acme/base", "acme/base", "acme/base/tuned"]
    assert [server.http.post(f"/predictions/{name}", content="?").text for name in ask] == ["blue", "blue", "red"]


def test_an_unknown_model_is_told_what_there_is(server, register):
    register("red", served_model_name="acme/red").raise_for_status()
    for number in range(23):
        server.http.post("/adapters", json={"model_name": "red", "name": f"a{number}", "src": "/x"}).raise_for_status()
    for method, path in (
        ("POST", "/predictions/acme/rde"),
        ("POST", "/predictions//opt/ml/rde"),
        ("GET", "/models/acme%2Frde/adapters"),
        ("GET", "/v1/models/acme/rde"),
        ("POST", "/v1/completions"),
    ):
        reply = server.http.request(method, path, json={"model": "rde", "prompt": "a"}, params={"model_name": "rde"})
        assert reply.status_code == 404
        assert "This server has first, acme/red, and the adapters a0, a1," in reply.text
        assert "a19 and 3 more" in reply.text


def test_the_idle_time_applies_at_once_and_outlives_a_reload(server, register):
    register("red", {"min_worker": 2, "max_idle_time": 3600}).raise_for_status()
    change = {"min_worker": 1, "max_idle_time": 1, "job_queue_size": 7, "device": -1, "batch_size": 1}
    server.http.put("/models/red", json=change).raise_for_status()
    wait_until(lambda: len(describe(server, "red")["workerGroups"][0]["workers"]) == 1)
    server.http.post("/models/red/reload").raise_for_status()
    assert [describe(server, "red")[key] for key in ("maxIdleSeconds", "queueSize")] == [1, 7]
    assert server.http.put("/models/red", params={"min_worker": 0, "synchronous": "false"}).status_code == 202
    wait_until(lambda: not describe(server, "red")["workerGroups"][0]["workers"])


def test_a_field_that_cannot_be_applied_is_refused_by_name(server, register):
    before = describe(server, "first")
    for field, value in (("batch_size", 4), ("min_workers", 2), ("device", 0), ("option.dtype", "fp16")):
        reply = server.http.put("/models/first", json={"max_idle_time": 5, field: value})
        assert (reply.status_code, reply.json()["message"].partition(":")[0]) == (400, field)
    for field, value in (("device", "gpu0"), ("max_worker", 0), ("retry_threshold", 1), ("batchSize", 2)):
        reply = register("red", {field: value})
        assert (reply.status_code, reply.json()["message"].partition(":")[0]) == (400, field)
    assert server.http.delete("/models/first", params={"model_version": "v2"}).status_code == 404
    assert describe(server, "first") == before

    server.http.put("/models/first", params={"ticket": "7"}).raise_for_status()
    assert "the unknown field 'ticket'" in server.log
