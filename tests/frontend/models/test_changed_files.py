"""A model's or an adapter's files change on disk. A stream gets the same tokens or an error, and the model serves."""

import contextlib
import json
import os
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from tests.adapters import save_adapter
from tests.djl_python.engine.models import save_tiny_model
from tests.ray_cluster import RAY_ENVIRONMENT, RayCluster
from tests.support import (
    MINILM,
    Server,
    in_parallel,
    is_gone,
    model_folder,
    sse_events,
    wait_until,
    write_model,
)

SHORT = {"prompt": "One", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 100, "stream": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
SLOW_ON_DEMAND = """
    import os, time
    from djl_python.engine.runners.kernel_runner import KernelRunner

    def forward(*arguments, original=KernelRunner.forward):
        time.sleep(0.2 * os.path.exists("slow"))
        original(*arguments)

    KernelRunner.forward = forward
"""


def other_weights(path):
    """The bytes of a file of the same size, in which every number has moved on by one place."""
    tensors = safetensors.torch.load(path.read_bytes())
    moved = {name: each.roll(1) for name, each in tensors.items()}
    changed = safetensors.torch.save(moved, {"format": "pt"})
    assert len(changed) == path.stat().st_size
    return changed


def rewrite(path, content):
    """In place, and with the modification time that it had."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path, content):
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def complete(server, **more):
    return server.http.post("/v1/completions", json=SHORT | more).raise_for_status().json()["choices"][0]["text"]


def kill_worker(server):
    (worker,) = server.workers
    worker.kill()
    wait_until(lambda: is_gone(worker))


def interrupted(server, change, find_workers=None, **more):
    """The text of a stream whose worker is killed after `change`, and its error if it had one."""
    (server.folder / "slow").touch()
    stream = server.open_stream("/v1/completions", LONG | more)
    head, (worker,) = stream.read(1), find_workers() if find_workers else server.workers
    change()
    worker.kill()
    (server.folder / "slow").unlink()
    events = [event for event in sse_events((head + stream.read()).decode()) if event != "[DONE]"]
    error = events.pop()["error"]["message"] if "error" in events[-1] else None
    return "".join(event["choices"][0]["text"] for event in events), error


def settle(server, workers=1):
    wait_until(lambda: server.http.get("/ping").is_success and len(server.workers) == workers)


@pytest.fixture(scope="module")
def weights(tmp_path_factory, tiny_folder):
    return shutil.copytree(tiny_folder, tmp_path_factory.mktemp("files") / "weights")


@pytest.fixture(scope="module")
def folder(weights):
    folder = weights.with_name("m")
    write_model(folder, SLOW_ON_DEMAND, model_id=weights, enable_lora="true", max_loras=1)
    for seed, name in enumerate(("red", "blue")):
        save_adapter(folder / "adapters" / name, weights, seed)
    return folder


@pytest.fixture(scope="module")
def shared_server(folder):
    with Server(folder, settings={"option.threads": 1, "option.max_rolling_batch_size": 2}) as server:
        server.folder = folder
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.http.put("/models/m", params={"max_worker": 1}).raise_for_status()
    settle(shared_server)
    return shared_server


def test_the_same_bytes_resume_however_they_got_there(server, weights, folder):
    def stir():
        replace(weights / WEIGHTS, (weights / WEIGHTS).read_bytes())
        for path in (*weights.iterdir(), *(folder / "adapters/red").iterdir()):
            path.touch()
        (weights / "results.json").write_text("{}")
        server.http.post("/adapters/red/update").raise_for_status()

    whole, resumed = complete(server, model="red", max_tokens=100), server.metric("ResumedRequests_total")
    assert interrupted(server, stir, model="red") == (whole, None)
    assert server.metric("ResumedRequests_total") == resumed + 1


@pytest.mark.parametrize("write", [rewrite, pytest.param(replace, marks=pytest.mark.thorough)])
def test_other_weights_end_a_stream_and_serve_those_that_waited(server, weights, write):
    old, whole, content = complete(server), complete(server, max_tokens=100), other_weights(weights / WEIGHTS)
    text, error = interrupted(server, lambda: write(weights / WEIGHTS, content))
    assert whole.startswith(text)
    assert "files have changed since it was loaded (model.safetensors)" in error
    raw = {"inputs": "One", "parameters": {"max_new_tokens": 8}}
    waited = in_parallel(
        lambda ask: ask(), [lambda: complete(server), lambda: server.invoke(raw).json()["generated_text"]]
    )
    settle(server)
    assert waited == [complete(server)] * 2 != [old] * 2


def test_a_request_that_was_queued_before_the_loss_is_kept(server, weights):
    old, (worker,) = complete(server), server.workers
    with ThreadPoolExecutor(1) as pool:
        worker.suspend()
        reply = pool.submit(complete, server)
        wait_until(lambda: server.metric("RunningRequests"))
        rewrite(weights / WEIGHTS, other_weights(weights / WEIGHTS))
        worker.kill()
        assert reply.result() == complete(server) != old


def test_an_adapters_tokenizer_is_not_read_from_other_files(server, weights, folder):
    src, definition = shutil.copytree(folder / "adapters/red", folder / "own"), (weights / "tokenizer.json").read_text()
    swapped = json.loads(definition)
    vocabulary = swapped["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    (src / "tokenizer.json").write_text(json.dumps(swapped))
    server.http.post("/adapters", params={"name": "own", "src": "own"}).raise_for_status()
    (src / "tokenizer.json").write_text(definition)
    assert "have changed" in server.http.post("/v1/completions", json=SHORT | {"model": "own"}).text
    server.http.delete("/adapters/own").raise_for_status()


def test_another_chat_template_reaches_the_frontend_too(server, weights):
    _, error = interrupted(server, lambda: (weights / "chat_template.jinja").write_text("{{ messages[0].content }}"))
    assert "(chat_template.jinja)" in error
    waited = server.http.post("/v1/chat/completions", json=CHAT | {"max_tokens": 1})
    assert waited.status_code == 503 or waited.json()["usage"]["prompt_tokens"] == 1
    settle(server)
    assert len(server.http.post("/tokenize", json=CHAT).json()["tokens"]) == 1


@pytest.mark.thorough
def test_files_that_do_not_load_are_reported_and_may_be_put_back(server, weights):
    before, content = complete(server), (weights / WEIGHTS).read_bytes()
    replace(weights / WEIGHTS, content[:1000])
    try:
        kill_worker(server)
        wait_until(lambda: "the new ones do not load" in server.http.get("/ping").text)
        assert server.http.get("/ping").status_code == 503
    finally:
        replace(weights / WEIGHTS, content)
    assert complete(server) == before


def test_scaling_never_mixes_weights(server, weights):
    old = complete(server)
    rewrite(weights / WEIGHTS, other_weights(weights / WEIGHTS))
    server.http.put("/models/m", params={"max_worker": 2}).raise_for_status()
    with ThreadPoolExecutor(8) as pool:  # more than one worker has places for
        wait_until(
            lambda: (
                set(pool.map(lambda _: complete(server), range(8))) != {old}
                or "no more workers until it is reloaded" in server.log
            )
        )
    assert complete(server) == old
    assert "reload it" in server.http.get("/ping").raise_for_status().text
    assert "reload it" in server.http.get("/models/m").json()[0]["models"][0]["error"]

    server.http.put("/models/m", params={"min_worker": 2}).raise_for_status()
    settle(server, 2)
    (new,) = set(in_parallel(lambda _: complete(server), range(8)))
    assert new != old


@pytest.mark.parametrize("route", ["none", "update", pytest.param("again", marks=pytest.mark.thorough)])
def test_a_stream_never_goes_on_with_another_version_of_its_adapter(server, folder, route):
    path = folder / "adapters/red" / ADAPTER_WEIGHTS
    old, whole, content = (
        complete(server, model="red"),
        complete(server, model="red", max_tokens=100),
        other_weights(path),
    )

    def change():
        rewrite(path, content)
        if route == "update":
            server.http.post("/adapters/red/update").raise_for_status()
        elif route == "again":
            server.http.delete("/adapters/red").raise_for_status()
            server.http.post("/adapters", params={"name": "red", "src": "adapters/red"}).raise_for_status()

    text, error = interrupted(server, change, model="red")
    assert whole.startswith(text)
    assert "the adapter 'red' has changed" in error
    assert complete(server, model="red") != old


def test_an_evicted_adapter_is_not_read_from_other_files(server, folder):
    old, path = complete(server, model="red"), folder / "adapters/red" / ADAPTER_WEIGHTS
    complete(server, model="blue")
    rewrite(path, other_weights(path))
    refused = server.http.post("/v1/completions", json=SHORT | {"model": "red"})
    assert (refused.status_code, "files have changed" in refused.text) == (424, True)
    server.http.post("/adapters/red/update").raise_for_status()
    assert complete(server, model="red") != old


def test_a_new_worker_moves_the_old_one_to_an_adapters_new_files(server, folder):
    old, path = complete(server, model="red"), folder / "adapters/red" / ADAPTER_WEIGHTS
    rewrite(path, other_weights(path))
    server.http.put("/models/m", params={"min_worker": 2}).raise_for_status()
    (new,) = set(in_parallel(lambda _: complete(server, model="red"), range(8)))
    assert new != old


@pytest.mark.thorough
def test_a_link_may_move_to_a_new_folder_and_the_old_one_go(tiny_folder, tmp_path):
    first, second = (shutil.copytree(tiny_folder, tmp_path / name) for name in ("v1", "v2"))
    replace(second / WEIGHTS, other_weights(second / WEIGHTS))
    (current := tmp_path / "current").symlink_to(first)
    with Server(current) as server:
        old = complete(server)
        current.unlink()
        current.symlink_to(second)
        shutil.rmtree(first)
        kill_worker(server)
        wait_until(lambda: "Reloaded current" in server.log)
        assert complete(server) != old


@pytest.mark.thorough
def test_an_embedder_comes_back_with_its_new_pooling(tmp_path):
    folder = tmp_path / "embedder"
    shutil.copytree(model_folder(MINILM), folder)
    with Server(folder) as server:
        assert server.http.get("/info").json()["model_type"]["embedding"]["pooling"] == "mean"
        pooling = json.loads((path := folder / "1_Pooling/config.json").read_text())
        path.write_text(json.dumps(pooling | {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}))
        kill_worker(server)
        wait_until(lambda: "Reloaded embedder" in server.log)
        assert server.http.get("/info").json()["model_type"]["embedding"]["pooling"] == "cls"


@pytest.mark.thorough
def test_a_pipeline_keeps_its_float32_weights_while_their_file_is_overwritten(tiny_folder, tmp_path):
    folder = save_tiny_model(shutil.copytree(tiny_folder, tmp_path / "m"), "llama", torch.float32, vocab_size=49152)
    with Server(folder, settings={"option.rolling_batch": "disable"}) as server:

        def ask():
            return server.invoke({"inputs": "One", "parameters": {"max_new_tokens": 8, "do_sample": False}}).json()

        old = ask()
        rewrite(folder / WEIGHTS, other_weights(folder / WEIGHTS))
        assert ask() == old
        kill_worker(server)
        wait_until(lambda: "Reloaded m" in server.log, 120)
        assert ask() != old


@pytest.mark.thorough
def test_on_ray_equal_files_resume_and_others_do_not(tiny_folder, tmp_path):
    """Each worker has a cache of digests to itself, as on separate machines."""
    weights = shutil.copytree(tiny_folder, tmp_path / "weights")
    cache = (
        "import protocol.system.file_digests as digests; digests._CACHE = f\"{os.environ['SCRATCH']}/{os.getpid()}\""
    )
    code = f"{textwrap.dedent(SLOW_ON_DEMAND)}\n{cache}"
    folder = write_model(tmp_path / "m", code, model_id=weights, env=f"SCRATCH={tmp_path}")
    with (
        contextlib.closing(RayCluster(2)) as cluster,
        Server(folder, "--ray", cluster.address, env=RAY_ENVIRONMENT) as server,
    ):

        def find_workers():
            return [each for node in range(2) for each in cluster.processes_on(node, "djl_python.worker")]

        server.folder, path, whole = folder, weights / WEIGHTS, complete(server, max_tokens=100)
        assert interrupted(server, lambda: replace(path, path.read_bytes()), find_workers) == (whole, None)
        _, error = interrupted(server, lambda: rewrite(path, other_weights(path)), find_workers)
        assert "(model.safetensors)" in error
        assert complete(server, max_tokens=100) != whole
