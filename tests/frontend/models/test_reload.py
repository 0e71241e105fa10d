"""New workers take over while the old ones finish."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import Server, is_gone, wait_until, write_model

CODE = """
    import pathlib, time
    from djl_python import Output

    def handle(inputs):
        global greeting
        if inputs.is_empty():
            greeting = inputs.get_property("greeting")
            return None
        while not pathlib.Path(inputs.get_as_json()).exists():
            time.sleep(0.01)
        return Output().add(f"{greeting} from v1")
"""


@contextlib.contextmanager
def steady_calls(call):
    """Yields the list of the replies so far."""
    replies, done = [], threading.Event()

    def keep_calling():
        while not done.wait(0.01):
            replies.append(call())

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            yield replies
        finally:
            done.set()
        calling.result()


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "greeter", CODE, greeting="hello")


def edit(path, old, new):
    """Keeping the size and the second, which is all that Python's bytecode cache looks at."""
    stamp = path.stat().st_mtime_ns
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(stamp, stamp ^ 1))


def test_sighup_loses_no_request_and_a_failed_load_changes_nothing(folder):
    with Server(folder) as server, steady_calls(lambda: (server.invoke(".").text, server.http.get("/ping"))) as replies:
        edit(folder / "model.py", "v1", "v2")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: replies and replies[-1][0] == "hello from v2")

        edit(folder / "model.py", "def handle", "fed handle")
        failed = server.http.post("/models/greeter/reload")
        assert (failed.status_code, "SyntaxError" in failed.text) == (500, True)
        wait_until(lambda: len(server.workers) == 1)
        assert server.invoke(".").text == "hello from v2"
        texts = [text for text, _ in replies]
        assert (texts == sorted(texts), set(texts)) == (True, {"hello from v1", "hello from v2"})
        assert {ping.status_code for _, ping in replies} == {200}


def test_old_workers_finish_what_they_have_and_scaling_is_kept(folder):
    with Server(folder) as server, ThreadPoolExecutor(3) as pool:
        assert server.http.put("/models/greeter", params={"min_worker": 2}).status_code == 200
        old_workers, held = server.workers, [pool.submit(server.invoke, "gate") for _ in range(3)]
        wait_until(lambda: (server.metric("RunningRequests"), server.metric("QueueDepth")) == (2, 1))
        edit(folder / "serving.properties", "hello", "howdy")
        assert server.http.post("/models/greeter/reload").json() == {"status": 'Model "greeter" reloaded.'}
        assert server.invoke(".").text == "howdy from v1"

        (folder / "gate").touch()
        assert [reply.result().text for reply in held] == ["hello from v1"] * 3
        wait_until(lambda: all(map(is_gone, old_workers)))
        wait_until(lambda: len(server.workers) == 2)  # once they are reaped
        assert server.is_at_rest()


def test_the_reload_flag_follows_both_files_and_survives_a_mistake(folder):
    with Server(folder, "--reload") as server:
        (folder / "serving.properties").write_text("option.greeting=howdy\nminWorkers=many\n")
        wait_until(lambda: "greeter was not reloaded. minWorkers" in server.log)
        assert server.invoke(".").text == "hello from v1"
        edit(folder / "serving.properties", "many", "1")
        wait_until(lambda: server.invoke(".").text == "howdy from v1")
        edit(folder / "model.py", "v1", "v2")
        wait_until(lambda: server.invoke(".").text == "howdy from v2")
        assert server.log.count("Reloading") == 3


def test_the_engine_reloads_under_a_stream(tiny_folder):
    long = {"prompt": "One", "max_tokens": 1000, "seed": 1, "ignore_eos": True, "logprobs": 20, "stream": True}
    short = {"messages": [{"role": "user", "content": "Hi " * 500}], "max_tokens": 2, "seed": 1}
    with Server(tiny_folder) as server, server.open_stream("/v1/completions", long) as stream:
        (old_worker,) = server.workers
        with steady_calls(lambda: server.http.post("/v1/chat/completions", json=short).json()["choices"]) as replies:
            assert server.http.post(f"/models/{tiny_folder.name}/reload").status_code == 200
        assert replies == replies[:1] * len(replies) != []
        assert not is_gone(old_worker)
        assert stream.read().count(b'"text":') == 1000
        wait_until(lambda: is_gone(old_worker))
