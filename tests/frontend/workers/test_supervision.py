"""Crashes and hangs of custom handlers, and the ways in which a server ends."""

import http.client
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import HANDLERS, Server, is_gone, json_lines, wait_until, write_model

STREAMER = """
    import ctypes, os, pathlib, subprocess, time
    from djl_python import Output

    def chunks(orders):
        for count in range(orders["chunks"]):
            yield count
            time.sleep(0.05)
        if orders.get("exit"):
            subprocess.Popen(["sleep", "60"])  # it holds the worker's output open
            os._exit(9)
        if orders.get("hold the GIL"):
            subprocess.Popen(["sleep", "60"])
            ctypes.PyDLL(None).sleep(60)

    def handle(inputs):
        if not inputs.is_empty():
            with pathlib.Path("calls").open("a") as calls:
                calls.write("x")
            return Output().add_stream_content(chunks(inputs.get_as_json()))
"""


def test_a_crash_loop_backs_off_and_ends_with_its_reason(tmp_path):
    with Server(write_model(tmp_path / "loop", STREAMER, keys={"retry_threshold": 2})) as server:
        for crashes in (1, 2, 3):
            *chunks, error = json_lines(server.invoke({"chunks": 3, "exit": True}))
            assert (len(chunks), error["code"], error["error"]) == (3, 503, "The worker exited with status 9")
            wait_until(lambda crashes=crashes: server.metric("WorkerRestarts_total") == crashes)
        assert (tmp_path / "loop/calls").read_text() == "xxx"  # none was replayed
        assert re.findall(r"starts in (\S+) s", server.log)[0] == "0.5"

        why = "Crash 3 is past retry_threshold=2: The worker exited with status 9"
        ping, live = server.http.get("/ping"), server.http.get("/live")
        assert (ping.status_code, ping.json()) == (500, {"loop": {"status": "FAILED", "error": why}})
        assert (live.status_code, live.json()["error"]) == (500, why)

        assert server.http.post("/models/loop/reload").status_code == 200
        assert (server.http.get("/ping").status_code, server.invoke({"chunks": 1}).status_code) == (200, 200)


def test_fail_fast_exits_with_an_error(tmp_path):
    with Server(write_model(tmp_path, STREAMER), settings={"retry_threshold": 0, "fail_fast": True}) as server:
        assert server.invoke({"chunks": 0, "exit": True}).status_code == 503
        assert server.process.wait(30) == 137


def test_an_async_worker_may_wait_but_not_block(tmp_path):
    code = """
        import asyncio, time
        from djl_python import Output

        async def handle(inputs):
            if not inputs.is_empty():
                await asyncio.sleep(1.5) if inputs.get_as_json() == "wait" else time.sleep(600)
                return Output().add("done")
    """
    with Server(write_model(tmp_path, code, hang_timeout=1)) as server:
        assert server.invoke("wait").text == "done"
        assert "no progress for 1 s" in server.invoke("block").json()["error"]


def test_one_long_step_is_no_hang(smol_folder):
    settings = {"option.hang_timeout": 1, "option.max_rolling_batch_prefill_tokens": 2000, "option.threads": 1}
    with Server(smol_folder, settings=settings) as server:
        assert server.invoke({"inputs": " cat" * 700, "parameters": {"max_new_tokens": 1}}).status_code == 200
        assert server.metric("WorkerRestarts_total") == 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_stuck_worker_and_its_children_end_with_a_killed_frontend(tmp_path, is_frozen):
    with Server(write_model(tmp_path, STREAMER)) as server:
        (worker,) = server.workers
        with server.raw_request("/invocations", {"chunks": 0, "hold the GIL": True}):
            (child,) = wait_until(worker.children)
            if is_frozen:
                worker.suspend()
            server.process.kill()
            wait_until(lambda: is_gone(worker) and is_gone(child), 20)


@pytest.mark.parametrize(
    ("grace", "how", "signals", "is_finished"),
    [
        (20, signal.SIGTERM, 1, True),
        (20, signal.SIGINT, 1, True),
        (0.5, signal.SIGTERM, 1, False),
        (20, signal.SIGINT, 2, False),
    ],
)
def test_a_signal_drains_within_the_grace_period(tmp_path, grace, how, signals, is_finished):
    chunks = 25 if is_finished else 5000
    with (
        Server(write_model(tmp_path, STREAMER), settings={"shutdown_grace": grace}) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        running = pool.submit(server.invoke, {"chunks": chunks})
        wait_until((tmp_path / "calls").exists)
        queued = pool.submit(server.invoke, {"chunks": 1})
        wait_until(lambda: server.metric("QueueDepth"))
        (worker,) = server.workers

        os.killpg(server.process.pid, how)
        wait_until(lambda: "Waiting up to" in server.log)
        if grace > 1:
            assert server.http.get("/ping").json()[tmp_path.name]["error"] == "The server is shutting down"
            assert [server.http.get(path).status_code for path in ("/ping", "/live", "/invocations")] == [503, 200, 503]
        if signals == 2:
            server.process.send_signal(how)

        assert (server.process.wait(15), is_gone(worker)) == (0, True)
        last = json_lines(running.result())[-1]
        assert last.get("outputs") == chunks - 1 if is_finished else last["error"] == "The server is shutting down"
        assert queued.result().status_code == (200 if is_finished else 503)
        assert "Traceback" not in server.log


def test_errors_leave_nothing_behind():
    with Server(HANDLERS / "plain") as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def fail():
            connection.request("POST", "/invocations", b'"raise"')
            with connection.getresponse() as reply:
                return reply.status, b"boom" in reply.read()

        processes, sizes = [psutil.Process(server.process.pid), *server.workers], []
        for count in (2000, 2000):  # the first ones take back pages that the load gave up
            assert {fail() for _ in range(count)} == {(424, True)}
            sizes.append(sum(process.memory_info().rss for process in processes))
        assert sizes[1] < sizes[0] + 2**20
        assert server.invoke({}).status_code == 201
        assert server.is_at_rest()
