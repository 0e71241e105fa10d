"""What was registered outlives a restart."""

import json
import shutil
import signal

import pytest

from frontend.models.registrations import Registrations
from protocol.errors import LoadError
from tests.support import Server, write_model

HANDLER = """
    import os
    from djl_python import Output

    adapters = {}

    def register_adapter(inputs):
        os.listdir(inputs.get_property("src"))
        adapters[inputs.get_property("name")] = inputs.get_as_string("pin")
        return Output()

    update_adapter = register_adapter

    def unregister_adapter(inputs):
        del adapters[inputs.get_property("name")]
        return Output()

    def handle(inputs):
        chosen = inputs.get_property("X-Amzn-SageMaker-Adapter-Identifier")
        return Output().add(adapters).add_property("x-adapter", chosen)
"""
# As the first release with this file wrote it.
VERSION_1 = """{"format_version": 1,
"models": [{"name": "m", "version": "3", "url": "/models/m", "keys": {"batch_size": "2"}}],
"adapters": [{"model_name": "m", "model_version": "3", "name": "a", "src": "loras/a", "preload": true, "pin": false,
"alias": null, "parameters": {"name": "a"}}]}"""


def test_models_workflows_and_adapters_outlive_a_kill(tmp_path):
    first, second = (write_model(tmp_path / name, HANDLER, enable_lora="true") for name in ("first", "second"))
    for name in ("kept", "dropped", "moved"):
        (first / name).mkdir()
    flow = {"name": "flow", "models": {"m": "second"}, "workflow": {"out": ["adapter", "a", "in"]}}
    flow["configs"] = {"adapters": {"a": {"model": "m", "name": "chosen", "src": "{model_dir}/first/kept"}}}
    (tmp_path / "flow.json").write_text(json.dumps(flow))
    settings = {"registrations_file": tmp_path / "state" / "registered.json"}
    with Server(first, settings=settings) as server:
        changes = [
            ("POST", "/models", {"url": str(second), "model_version": "1", "batch_size": 2, "max_batch_delay": 0}),
            ("PUT", "/models/second", {"job_queue_size": 5}),
            ("POST", "/models", {"url": str(second), "model_name": "gone"}),
            ("DELETE", "/models/gone", {}),
            ("POST", "/workflows", {"url": str(tmp_path / "flow.json")}),
            *(("POST", "/models/first/adapters", {"name": name, "src": name}) for name in ("kept", "dropped", "moved")),
            ("POST", "/models/first/adapters/kept/update", {"pin": True}),
            ("DELETE", "/models/first/adapters/dropped", {}),
            ("POST", "/models/second/adapters", {"name": "other", "src": str(first / "kept")}),
        ]
        for method, path, fields in changes:
            server.http.request(method, path, params=fields).raise_for_status()
        server.stop(signal.SIGKILL)

    shutil.rmtree(first / "moved")
    with Server(first, settings=settings) as server:
        replies = {name: server.http.post(f"/predictions/{name}").json() for name in ("first", "second/1", "flow")}
        assert replies == {"first": {"kept": "true"}, "second/1": {"other": "false"}, "flow": {"chosen": "false"}}
        assert server.http.post("/predictions/flow").headers["x-adapter"] == "chosen"
        (model,) = server.http.get("/models/second").json()[0]["models"]
        assert (model["batchSize"], model["queueSize"], server.http.get("/models/gone").status_code) == (2, 5, 404)
        assert "'moved' of 'first' was not restored" in server.log
        assert "moved" in settings["registrations_file"].read_text()
        for path in ("/models/first/adapters/moved", "/models/second", "/workflows/flow"):
            server.http.delete(path).raise_for_status()
    stored = Registrations(settings["registrations_file"]).stored
    assert (stored.models, [each.name for each in stored.adapters]) == ([], ["kept"])
    assert [path.name for path in (tmp_path / "state").iterdir()] == ["registered.json"]


def test_version_1_opens_whole_as_an_editor_saves_it(tmp_path):
    (path := tmp_path / "file").write_bytes(b"\xef\xbb\xbf" + VERSION_1.replace("\n", " \r\n").encode())
    assert Registrations(path).stored.model_dump() == json.loads(VERSION_1) == json.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("text", "cause"), [(VERSION_1[:50], "JSON"), (VERSION_1.replace(": 1,", ": 2,"), "format_version"), ("", "JSON")]
)
def test_a_file_that_cannot_be_read_is_left_as_it_is(tmp_path, text, cause):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(LoadError, match=f"registrations_file: cannot use {path}: .*{cause}"):
        Registrations(path)
    assert path.read_text() == text
