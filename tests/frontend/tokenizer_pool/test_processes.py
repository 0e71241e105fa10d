"""`option.tokenizer_pool_type=process`, through the server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import MINILM, Server, is_gone, wait_until

PROCESSES = {"option.tokenizer_pool_type": "process", "option.tokenizer_pool_size": 1}
TEXT = "Où est la gare? " * 50
CHAT = {"messages": [{"role": "user", "content": TEXT}]}
BRIEF = {"max_tokens": 2, "temperature": 0}


@pytest.fixture(scope="module")
def server(smol_folder):
    with Server(smol_folder, MINILM, settings=PROCESSES) as server:
        yield server


def members(server):
    found = []
    for child in server.workers:
        with contextlib.suppress(psutil.Error):
            found += [child] * ("frontend.tokenizer_pool.workers" in child.cmdline())
    return found


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"inputs": TEXT, "parameters": {"max_new_tokens": 2}}),
        ("/v1/completions", {"prompt": TEXT, "truncate_prompt_tokens": 9, "echo": True} | BRIEF),
        ("/v1/chat/completions", CHAT | BRIEF | {"tools": [{"function": {"name": "nap"}}]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 2**19}]}),
        ("/tokenize", {"inputs": TEXT}),
        ("/tokenize", CHAT | {"return_token_strs": True}),
        ("/detokenize", {"tokens": [504, 2644]}),
    ],
)
def test_processes_answer_as_threads_do(server, smol, path, body):
    def answer(target):
        reply = target.http.post(path, json=body)
        assert reply.status_code == (400 if len(str(body)) > 2**19 else 200), reply.text
        reply = reply.json()
        return (reply["choices"], reply["usage"]) if "choices" in reply else reply

    assert answer(server) == answer(smol)


def test_encoders_use_them_too(server):
    assert len(server.http.post("/embed", json={"inputs": [TEXT, "b"]}).json()) == 2
    (tokens,) = server.http.post("/tokenize", params={"model_name": MINILM}, json={"inputs": "cat"}).json()
    assert [token["text"] for token in tokens] == ["[CLS]", "cat", "[SEP]"]
    assert server.http.get("/info").json()["validation_workers"] == 1


def test_ping_shows_a_pool_whose_members_keep_dying(server):
    def tokenize():
        return server.http.post("/tokenize", json={"prompt": "A cat"})

    def kill_members():
        for member in members(server):
            member.kill()
            wait_until(lambda member=member: is_gone(member))

    expected = tokenize().json()
    kill_members()
    assert tokenize().json() == expected

    kill_members()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(tokenize)
        wait_until(lambda: kill_members() or call.done())
    ping = server.http.get("/ping")
    assert (call.result().status_code, ping.status_code) == (500, 503)
    (report,) = (report for report in ping.json().values() if report["status"] == "Unhealthy")
    assert report["error"] == "The tokenizer failed twice in a row: its process ended with status -9"
    assert server.http.get("/live").status_code == 200

    wait_until(lambda: server.http.get("/ping").status_code == 200)
    assert tokenize().json() == expected


def test_members_end_with_a_frontend_that_is_killed(server):
    left = members(server)
    assert left
    server.process.kill()
    wait_until(lambda: all(map(is_gone, left)))
