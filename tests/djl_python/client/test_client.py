"""`djl_python.client`, against the real server, and against a mock for what that will not do on demand."""

import asyncio
import concurrent.futures
import email.utils
import subprocess
import sys
import time

import pytest
import uvloop

from djl_python import client as errors
from djl_python.client import AsyncClient, Client, Response
from tests.mock_server import mock_server, skipped_sleeps
from tests.support import SMOL, in_parallel, wait_until

PROMPTS = ["The capital of France is", "One, two, three,", "Ünï"]
GREEDY = {"do_sample": False, "max_new_tokens": 6}
ENDLESS = {"ignore_eos": True, "max_new_tokens": 8000}
COMPLETION = {"choices": [{"text": "a", "finish_reason": None}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


@pytest.fixture
def client(smol):
    with Client(smol.url) as client:
        yield client


@pytest.fixture(scope="module")
def expected(smol):
    reply = smol.http.post("/v1/completions", json={"prompt": PROMPTS, "temperature": 0, "max_tokens": 6})
    return [choice["text"] for choice in reply.json()["choices"]]


def wait_for_running(server, count):
    wait_until(lambda: server.metric("RunningRequests") == count, 10)


def test_every_way_to_ask_gives_the_servers_text(smol, client, expected):
    result = client.query({"query": PROMPTS}, **GREEDY)
    assert (result.response, result.time_taken > 0) == (expected, True)
    assert client.query_async({"query": PROMPTS[0]}, **GREEDY).result().response == expected[:1]
    assert Client(smol.url + "/v1/", model=SMOL)(PROMPTS[0], **GREEDY) == [Response(expected[0], 5, 6, "length")]
    assert client.generate([], **GREEDY) == []

    tokens, called = list(client.stream(PROMPTS[0], **GREEDY)), []
    assert "".join(map(str, tokens)) == expected[0]
    assert [(each.generated_length, each.finish_reason) for each in tokens[-2:]] == [(5, "none"), (6, "length")]
    assert client.generate(PROMPTS[0], streaming_fn=called.append, **GREEDY) is None
    assert called == [[token] for token in tokens]


def test_keywords(client, expected):
    def ask(**keywords):
        return client(PROMPTS[1], **{"do_sample": False} | keywords)[0]

    assert ask(max_length=9).generated_length == ask(max_length=9, max_new_tokens=50).generated_length == 3
    assert ask(max_new_tokens=6, return_full_text=True).generated_text == PROMPTS[1] + expected[1]
    stopped = ask(stop="five, six")  # several tokens, and no limit given
    assert (stopped.generated_text, stopped.finish_reason) == (" four, ", "stop")
    assert ask(stop=",", min_new_tokens=5).generated_length >= 5
    one, again, other = (client("A", max_new_tokens=12, seed=seed) for seed in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize(
    ("keywords", "kind", "field"),
    [
        ({"temperature": 0}, errors.BadRequest, "temperature"),
        ({"num_beams": 2}, errors.BadRequest, "num_beams"),
        ({"max_length": 1}, errors.BadRequest, "max_length"),
        ({"max_new_tokens": 10**6}, errors.BadRequest, "max_new_tokens"),
        ({"model": "absent", "max_new_tokens": 1}, errors.NotFound, "model"),
    ],
)
def test_errors_name_the_keyword(client, keywords, kind, field):
    for call in (lambda: client("A cat", **keywords), lambda: list(client.stream("A cat", **keywords))):
        with pytest.raises(kind, match=f"(?i){field}") as raised:
            call()
        assert raised.value.field == field


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"url": "127.0.0.1:8080"}, "url"),
        ({"url": "http://[x"}, "url"),
        ({"url": "http://127.0.0.1:port"}, "url"),
        ({"api_key": "a\nb"}, "api_key"),
        ({"url": "http://user:word@127.0.0.1", "api_key": "k"}, "api_key"),
        ({"timeout": float("inf")}, "timeout"),
    ],
)
def test_a_client_that_could_never_work_is_not_made(arguments, field):
    with pytest.raises(errors.BadRequest, match=f"^{field}: "):
        Client(**arguments)


def test_an_unknown_model_is_named_also_when_the_prompt_is_counted_first(client):
    with pytest.raises(errors.NotFound, match=r"^Model not found: absent\. This server has "):
        client("A cat", model="absent")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_one_client_from_many_threads_and_inside_their_loops(smol, expected, run):
    blocking, waiting = in_parallel(lambda kind: kind(smol.url), [Client, AsyncClient])

    async def ask(prompt):
        future = blocking.query_async({"query": prompt}, **GREEDY)
        return {
            *blocking.query({"query": prompt}, **GREEDY).response,
            *(await asyncio.wrap_future(future)).response,
            *(await waiting.query({"query": prompt}, **GREEDY)).response,
            *map(str, await waiting.generate(prompt, **GREEDY)),
            "".join([str(token) async for token in waiting.stream(prompt, **GREEDY)]),
        }

    assert in_parallel(lambda prompt: run(ask(prompt)), PROMPTS) == [{text} for text in expected]


def test_a_futures_callback_may_call_the_client(client, expected):
    answers = []
    future = client.query_async({"query": "A"}, max_new_tokens=3)
    future.add_done_callback(lambda _: answers.extend(client(PROMPTS[0], **GREEDY)))
    assert str(wait_until(lambda: answers)[0]) == expected[0]


def test_overlapping_calls_share_the_batch_and_cancelling_frees_their_slots(smol, client):
    futures = [client.query_async({"query": ["A", "B"]}, **ENDLESS) for _ in range(3)]
    assert all(future.running() for future in futures)
    wait_for_running(smol, 6)
    assert futures[0].cancel()
    wait_for_running(smol, 4)
    client.close()
    assert len(concurrent.futures.wait(futures, 10).done) == 3
    assert all(future.cancelled() and not future.running() for future in futures)
    wait_for_running(smol, 0)


def test_every_way_to_leave_a_call_frees_its_slot(smol, client):
    with client.stream("A", **ENDLESS) as stream:
        next(stream)
    assert list(stream) == []
    for _ in client.stream("A", **ENDLESS):
        break
    with pytest.raises(errors.BadRequest, match="prompt"):
        client(["A", ""], **ENDLESS)

    async def leave():
        waiting = AsyncClient(smol.url)
        async for _ in waiting.stream("A", **ENDLESS):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiting.generate("A", **ENDLESS), 0.2)

    asyncio.run(leave())
    wait_for_running(smol, 0)


def test_a_program_imports_no_model_code_forks_and_exits_quietly(smol, expected):
    program = f"""
import multiprocessing, sys
from djl_python.client import Client
client = Client({smol.url!r})
def ask(prompt): return str(client(prompt, **{GREEDY})[0])
ask("A")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(ask, {PROMPTS}), ask({PROMPTS[0]!r}), sys.modules.keys() & {{"torch", "transformers", "numba"}})
left_open = client.stream("A", **{ENDLESS})
next(left_open)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == (f"{expected} {expected[0]} set()\n", "")


@pytest.mark.parametrize("header", [lambda: 7200, lambda: email.utils.formatdate(time.time() + 7200, usegmt=True)])
def test_a_retry_waits_as_long_as_it_is_told(header):
    def answer(exchange):
        exchange.reply(COMPLETION) if server.seen[1:] else exchange.reply({}, 503, retry_after=header())

    with mock_server(answer) as server, skipped_sleeps(server) as sleeps:
        assert str(Client(server.url, api_key="k", timeout=None)("A", **GREEDY)[0]) == "a"
    assert sleeps == [(pytest.approx(7200, rel=0.05), 1)]
    assert server.seen[1].headers["Authorization"] == "Bearer k"


@pytest.mark.parametrize(
    ("answer", "kind", "tries"),
    [
        (lambda exchange: exchange.reply({}, 429), errors.Unavailable, 2),
        (lambda exchange: exchange.reply({}, 503, retry_after=3600), errors.Unavailable, 1),
        (lambda exchange: None, errors.ConnectionFailed, 2),
        (lambda exchange: exchange.reply({}, 401), errors.Unauthorized, 1),
        (lambda exchange: exchange.reply("<html>", 500), errors.ServerError, 1),
        (lambda exchange: exchange.reply({"generated_text": "a"}), errors.ServerError, 1),
        (lambda exchange: exchange.rfile.read(1), errors.Timeout, 1),
    ],
)
def test_what_is_retried_and_what_is_raised(answer, kind, tries):
    with mock_server(answer) as server, pytest.raises(kind):
        Client(server.url, retries=1, timeout=1)("A", **GREEDY)
    assert len(server.seen) == tries


@pytest.mark.parametrize(
    ("end", "kind"),
    [
        (lambda exchange: None, errors.ConnectionFailed),
        (lambda exchange: exchange.event({"error": {"message": "Lost", "param": None}}), errors.ServerError),
        (lambda exchange: exchange.rfile.read(1), errors.Timeout),
    ],
)
def test_a_stream_that_breaks_raises_after_its_tokens(end, kind):
    with mock_server(lambda exchange: (exchange.reply(), exchange.event(COMPLETION), end(exchange))) as server:
        stream = Client(server.url, timeout=1).stream("A", **GREEDY)
        assert str(next(stream)) == "a"
        with pytest.raises(kind):
            next(stream)
    assert len(server.seen) == 1
