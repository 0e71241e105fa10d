"""Readers that stall, senders that stall, and more requests than there is room for."""

import http.client
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.support import HANDLERS, Server, wait_until

WORDY = {"prompt": "One", "max_tokens": 300, "seed": 1, "ignore_eos": True, "logprobs": 100, "stream": True}
SHORT = {"inputs": "Hi", "parameters": {"max_new_tokens": 300, "ignore_eos_token": True}}
LIMITS = {
    "option.max_rolling_batch_size": 1,
    "option.kv_cache_tokens": 320,
    "option.max_logprobs": 100,
    "option.threads": 1,
    "client_timeout": 3,
    "max_request_size": 200_000,
    "max_total_request_size": 300_000,
}


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, settings=LIMITS) as server:
        yield server


def choices(stream):
    return re.findall(rb'"choices".*', stream)


def test_a_stalled_reader_gives_up_its_slot_and_its_blocks_and_loses_nothing(server):
    undisturbed = choices(server.http.post("/v1/completions", json=WORDY).content)
    steps = server.metric("RollingBatchSize_count")
    with server.open_stream("/v1/completions", WORDY) as stream:
        wait_until(lambda: server.metric("PausedRequests"))
        assert server.metric("RollingBatchSize_count") - steps < 280
        assert (
            server.invoke({"inputs": " cat" * 300, "parameters": {"max_new_tokens": 1}}).status_code == 200
        )  # it needs the only slot, and every block
        assert choices(stream.read()) == undisturbed
    assert len(undisturbed) == 300
    wait_until(server.is_at_rest)


def test_a_reader_is_dropped_when_it_stalls_but_not_when_it_is_slow(server):
    with server.open_stream("/v1/completions", WORDY) as stalled, server.open_stream("/v1/completions", WORDY) as slow:
        received = b""
        while not server.metric("StalledClients_total"):
            received += slow.read(2**13)
            time.sleep(0.1)
        assert len(choices(received + slow.read())) == 300
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            stalled.read()
    wait_until(server.is_at_rest)


def test_a_disconnect_frees_a_paused_request(server):
    stalled = server.metric("StalledClients_total")
    with server.open_stream("/v1/completions", WORDY):
        wait_until(lambda: server.metric("PausedRequests"))
    wait_until(server.is_at_rest)
    assert server.metric("StalledClients_total") == stalled


def test_bodies_share_a_budget_which_a_stalled_sender_loses(server):
    large = {"inputs": "Hi", "padding": "x" * 150_000}
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sender:
        sender.sendall(b"POST /invocations HTTP/1.1\r\nHost: test\r\nContent-Length: 200000\r\n\r\n" + b" " * 190_000)
        for _ in range(5):  # turns of the server's loop, or the next body could take the budget before this one does
            server.http.get("/live")
        assert "max_total_request_size" in server.invoke(large).text
        assert server.invoke(SHORT).status_code == 200
        assert sender.recv(1000).startswith(b"HTTP/1.1 408")
    assert [server.invoke(large).status_code for _ in range(3)] == [200] * 3


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sender:
        sender.sendall(b"GET /ping HTTP/1.1\r\nX: " + b"x" * 2**20)
        assert sender.recv(1000).startswith(b"HTTP/1.1 431")


def test_the_excess_of_an_overload_is_refused_before_any_request_is_served(tmp_path):
    settings = {"option.max_rolling_batch_size": 1, "job_queue_size": 4}
    with Server(HANDLERS / "rolling", settings=settings) as server, ThreadPoolExecutor(50) as pool:
        script = {"script": [{"until": str(tmp_path / "gate")}]}
        replies = as_completed([pool.submit(server.invoke, script) for _ in range(50)], 60)
        assert [next(replies).result().status_code for _ in range(45)] == [503] * 45
        assert [server.http.get(path).status_code for path in ("/ping", "/live")] == [200, 200]
        (tmp_path / "gate").touch()
        assert [reply.result().status_code for reply in replies] == [200] * 5
