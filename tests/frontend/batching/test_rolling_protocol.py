"""The rolling batch between two real processes, with a scripted handler."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import HANDLERS, Server, in_parallel, wait_until

TICK = {"sleep": 0.02}


class Scripted(Server):
    def __init__(self, folder, **settings):
        self.folder, self._seen, self._pool = folder, 0, ThreadPoolExecutor(64)
        super().__init__(HANDLERS / "rolling", settings=settings, env={"STEP_LOG": str(folder / "steps")})

    @property
    def steps(self):
        return [json.loads(line) for line in (self.folder / "steps").read_text().split("\n")[self._seen : -1]]

    def forget_steps(self):
        self._seen += len(self.steps)

    def run(self, *script, **options):
        return self.invoke({"script": script}, **options)

    def start(self, *script):
        return self._pool.submit(self.run, *script)

    def hold(self, *rest):
        """Start a request whose first step lasts until the returned gate is touched."""
        gate, before = self.folder / f"gate-{time.monotonic_ns()}", len(self.steps)
        reply = self.start({"until": str(gate)}, *rest)
        wait_until(lambda: len(self.steps) > before)
        return gate, reply

    def queue(self, *scripts):
        before, replies = self.metric("QueueDepth"), [self.start(*script) for script in scripts]
        wait_until(lambda: self.metric("QueueDepth") == before + len(scripts))
        return replies


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {"option.max_rolling_batch_size": 4, "job_queue_size": 6}
    with Scripted(tmp_path_factory.mktemp("rolling"), **settings) as server:
        server.warm_up = server.steps[0]
        yield server


@pytest.fixture
def server(shared):
    assert shared.run("ok").text == "ok"  # the last test left it working
    shared.forget_steps()
    return shared


def test_the_warm_up_call_carries_the_configuration(server):
    expected = {"greeting": "hello", "job_queue_size": "6", "handler": "handle", "device_id": "-1"}
    assert server.warm_up["content"] == {}
    assert server.warm_up["properties"].items() >= (expected | {"model_dir": str(HANDLERS / "rolling")}).items()


def test_bodies_seeds_properties_and_query_fields_travel_once(server):
    reply = server.run("a", "b", headers={"X-Tag": "t", "x-request-id": "r1"}, params={"adapter": "red", "seed": "x"})
    assert (reply.text, reply.headers["x-request-id"]) == ("ab", "r1")
    first, second = server.steps
    assert json.loads(first["content"]["batch_000.data"]) == {"script": ["a", "b"]}
    assert 0 <= int(first["content"]["batch_000.seed"]) < 2**32
    assert first["content"]["batch_000.adapter"] == "red"
    assert (
        first["properties"].items() >= {"batch_size": "1", "batch_000.x-tag": "t", "batch_000.requestId": "r1"}.items()
    )
    assert second["content"] == {"batch_000.data": ""}
    assert second["properties"].keys() == {"batch_size", "handler", "model_dir", "device_id"}


def test_headers_wait_for_the_first_text_and_a_single_chunk_has_a_length(server):
    reply = server.run("", {"property": ["batch_0_Content-Type", "text/x"]}, {"property": ["Dropped", "1"]}, "whole")
    assert (reply.headers["content-type"], reply.headers["content-length"]) == ("text/x", "5")
    assert "dropped" not in reply.headers


def test_every_free_slot_fills_at_the_next_step_and_no_more(server):
    gate, held = server.hold()
    replies = server.queue(*[[str(index)] * 3 for index in range(7)])
    gate.touch()
    assert [reply.result().text for reply in [held, *replies]] == ["", *(str(index) * 3 for index in range(7))]
    assert [step["properties"]["batch_size"] for step in server.steps] == list("1444333")


def test_requests_join_and_leave_a_running_batch(server):
    def run(index):
        time.sleep(0.01 * index)
        return server.run(*[f"{index}.", TICK] * (1 + index % 4)).text

    assert in_parallel(run, range(10)) == [f"{index}." * (1 + index % 4) for index in range(10)]


def test_legacy_items_and_text_that_looks_like_an_error(server):
    def item(data, last):
        return {"raw": json.dumps({"data": data, "last": last})}

    reply = server.run(item('{"code": 404}', False), item('{"code": 500}', True))
    assert (reply.status_code, reply.text) == (200, '{"code": 404}{"code": 500}')
    reply = server.run(item('{"code": 424, "error": "bad"}', True))
    assert (reply.status_code, reply.json()) == (424, {"code": 424, "error": "bad"})


def test_an_items_error_sets_its_status_and_spares_the_others(server):
    gate, bystander = server.hold("a", "b")
    (failing,) = server.queue([{"item": {"data": "lost", "last": True, "code": 400, "error": "no"}}])
    gate.touch()
    assert (failing.result().status_code, failing.result().json()) == (400, {"code": 400, "error": "no"})
    assert bystander.result().text == "ab"


def test_a_late_error_ends_the_stream_in_its_own_framing(server):
    failure = {"item": {"last": True, "code": 424, "error": "late"}}
    assert server.run("a\n", TICK, failure).text == 'a\n{"code": 424, "error": "late"}'
    reply = server.run({"property": ["batch_0_Content-Type", "text/event-stream"]}, "data: a\n\n", TICK, failure)
    assert reply.text == 'data: a\n\ndata: {"code": 424, "error": "late"}\n\n'


def test_an_error_without_last_gives_up_its_slot_and_misaligns_nobody(server):
    gate, failing = server.hold(*[{"item": {"code": 424, "error": "stuck"}}] * 5000)
    (bystander,) = server.queue(["a", "b", "c"])
    gate.touch()
    assert (failing.result().status_code, bystander.result().text) == (424, "abc")
    assert server.run("next").text == "next"
    assert server.steps[-1]["properties"].items() >= {"batch_size": "1", "reset_rollingbatch": "true"}.items()


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ({"raise": "the weights melted"}, 424, "the weights melted"),
        ({"raise": "CUDA error: out of memory"}, 507, "out of memory"),
        ({"extra": True}, 424, "2 items for a batch of 1"),
        ({"raw": ""}, 424, "malformed reply item"),
        ({"item": {"last": True}}, 424, "no data"),
        ({"item": {"data": "", "code": "x"}}, 424, "malformed reply item"),
        ({"exit": 9}, 503, "exited with status 9"),
    ],
)
def test_a_failed_step_ends_its_requests_and_resets_once(server, fault, status, cause):
    reply = server.run("", fault, "never")
    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert cause in reply.text
    assert server.run("a", "b").text == "ab"
    assert [step["properties"].get("reset_rollingbatch") for step in server.steps[-2:]] == ["true", None]


def test_a_request_that_arrives_during_a_failing_step_is_served(server):
    gate, first = server.hold({"until": str(second_gate := server.folder / "second")})
    (doomed,) = server.queue([{"raise": "boom"}])
    gate.touch()
    wait_until(lambda: len(server.steps) == 2)
    (late,) = server.queue(["fine"])
    second_gate.touch()
    assert [reply.result().status_code for reply in (first, doomed, late)] == [424, 424, 200]


@pytest.mark.parametrize("key", ["batch_x_y", "batch_7_Beyond", "batch_0_Bad Name", "batch_0_Content-Length"])
def test_a_senseless_reply_property_is_dropped(server, key):
    assert server.run({"property": [key, "1"]}, "fine").text == "fine"


def test_a_full_queue_is_refused_at_once(server):
    gate, _ = server.hold()
    admitted = server.queue(*[["ok"]] * 9)  # three free slots and six places in the queue
    refused = server.run("no")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert refused.json()["type"] == "WlmCapacityException"
    assert server.http.get("/ping").json() == {"rolling": {"status": "Healthy"}}
    gate.touch()
    assert [reply.result().text for reply in admitted] == ["ok"] * 9


def test_a_request_abandoned_in_the_queue_never_runs(server):
    gate, held = server.hold()
    with server.raw_request("/invocations", {"script": ["ghost"]}):
        wait_until(lambda: server.metric("QueueDepth"))
    wait_until(lambda: not server.metric("QueueDepth"))
    (later,) = server.queue(["ok"])
    gate.touch()
    assert (held.result().status_code, later.result().text) == (200, "ok")
    assert "ghost" not in str(server.steps)


def test_a_disconnect_keeps_positions_aligned_for_a_handler_that_cannot_cancel(server):
    with server.raw_request("/invocations", {"script": ["x", TICK] * 15}) as connection:
        connection.recv(1)
        bystander = server.start(*["b", TICK] * 20)
    assert bystander.result().text == "b" * 20
    assert "cancelled_items" not in str(server.steps)


def test_a_stalled_reader_is_dropped_and_delays_nobody(server):
    with server.raw_request("/invocations", {"script": [{"size": 2**20}] * 64}) as connection:
        wait_until(lambda: len(server.steps) == 64)
        assert server.run("ok").text == "ok"
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += connection.recv(2**20)
    assert len(received) < 32 * 2**20
    assert b"bytes behind" in received[-300:]


def test_timeouts(tmp_path):
    with Scripted(tmp_path, **{"option.predict_timeout": 1, "option.max_rolling_batch_size": 1}) as server:
        long = server.start(*["x", {"sleep": 0.1}] * 20)
        wait_until(lambda: len(server.steps) > 1)
        waited = server.run("never")
        assert (waited.status_code, waited.headers["retry-after"]) == (503, "1")
        assert server.metrics()["RollingBatchTimeout_total", "rolling"] == 1
        assert long.result().text == "x" * 20  # the timeout is for a step, not for a generation

        (hung_worker,) = server.workers
        hung = server.run({"sleep": 600})
        assert (hung.status_code, "option.predict_timeout" in hung.text) == (503, True)
        wait_until(lambda: not hung_worker.is_running() and server.http.get("/ping").is_success)
        assert server.run("ok").text == "ok"
        assert server.steps[-1]["properties"]["reset_rollingbatch"] == "true"
