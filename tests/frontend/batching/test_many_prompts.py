"""One completion with more prompts than the batch has slots."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import Server, wait_until

SHORT = {"prompt": "Hello", "max_tokens": 3, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, settings={"option.max_rolling_batch_size": 4, "job_queue_size": 4}) as server:
        yield server


def complete(server, body):
    return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]


def test_a_newcomer_waits_for_none_of_its_prompts(server):
    alone, finished = complete(server, SHORT), server.metric("tgi_request_success")
    with server.raw_request("/v1/completions", SHORT | {"prompt": ["One"] * 100, "max_tokens": 8000}):
        wait_until(lambda: server.metric("RunningRequests") == 4)
        assert complete(server, SHORT) == alone
        assert (server.metric("QueueDepth"), server.metric("tgi_request_success")) == (96, finished + 1)
    wait_until(server.is_at_rest)


def test_giving_up_slots_changes_no_answer(server):
    large = SHORT | {"prompt": [f"Day {day}" for day in range(6)], "max_tokens": 150, "logprobs": 0}
    with ThreadPoolExecutor(1) as pool:
        disturbed = pool.submit(complete, server, large)
        while not disturbed.done():
            complete(server, SHORT | {"prompt": ["a", "b"]})
    assert disturbed.result() == complete(server, large)
