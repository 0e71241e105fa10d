"""The folders in `examples/`, served together by one server."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support import EXAMPLES, Server, copy_with_chat_model, in_parallel, json_lines

NAMES = sorted(path.parent.name for path in EXAMPLES.glob("*/model.py"))
SESSION = "X-Amzn-SageMaker-Session-Id"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"option.sessions_path": tmp_path_factory.mktemp("sessions"), "max_batch_delay": 500}
    copies = tmp_path_factory.mktemp("examples")
    with Server(*(copy_with_chat_model(EXAMPLES / name, copies / name) for name in NAMES), settings=settings) as server:
        yield server


def ask(server, name, body, **options):
    return server.http.post(f"/predictions/{name}", json=body, **options)


@pytest.mark.parametrize("name", NAMES)
def test_the_requests_that_an_example_suggests_succeed(server, name):
    commands = re.findall(r"^curl .*", (EXAMPLES / name / "model.py").read_text(), re.MULTILINE)
    assert commands
    for command in commands:
        command = command.replace("localhost:8080/invocations", f"{server.url}/predictions/{name}")
        assert subprocess.check_output([*shlex.split(command), "--silent", "--fail"])


def test_plain(server):
    reply = server.http.post("/predictions/plain", content="to be or not to be")
    assert reply.json() == {"words": 6, "common": {"to": 2, "be": 2}}


def test_the_classifier_batches_and_answers_each_request_its_own(server):
    texts = ["What a fine day", "This is dreadful"] * 4
    replies = in_parallel(lambda text: server.http.post("/predictions/classifier", content=text).json(), texts)
    assert [reply["label"] for reply in replies] == ["POSITIVE", "NEGATIVE"] * 4
    assert max(reply["batch_size"] for reply in replies) > 1


def test_a_custom_rolling_backend(server):
    def reverse(count):
        return ask(server, "rolling", {"inputs": " ".join(map(str, range(count)))} if count else {})

    bad, *replies = in_parallel(reverse, range(0, 400, 10))
    assert (bad.status_code, bad.json()["error"]) == (424, "Input Parsing failed. inputs: is required")
    for count, reply in zip(range(10, 400, 10), replies, strict=True):
        assert reply.json()["generated_text"].split() == list(map(str, reversed(range(count))))
    lines = json_lines(ask(server, "rolling", {"inputs": "a b", "stream": True}))
    assert [line["token"]["text"] for line in lines] == ["b ", "a"]


def test_formatters_over_the_engine(server):
    question = {"q": "What is the capital of France?"}
    whole, streamed, bad = in_parallel(
        lambda body: ask(server, "formatters", body), [question, question | {"stream": True}, {}]
    )
    assert "PARIS" in whole.json()["answer"] == streamed.text
    assert "content-type" not in whole.headers
    assert (bad.status_code, bad.json()["error"]) == (424, "Input Parsing failed. 'q'")
    assert "Handler: djl_python.huggingface:handle, input_formatter read_question, output_formatter shout" in server.log
    chat = server.http.post("/v1/chat/completions", json=question | {"model": "formatters"})
    assert chat.text == whole.text


def test_an_async_handler_serves_calls_side_by_side(server):
    with server.http.stream("POST", "/predictions/async", json={"from": 10_000}) as long:
        lines = long.iter_lines()
        assert json.loads(next(lines))["number"] == 10_000
        for reply in in_parallel(lambda _: ask(server, "async", {"from": 2}), range(20)):
            assert [line["number"] for line in json_lines(reply)] == [2, 1, 0]
            assert reply.headers["content-type"] == "application/jsonlines"
    bad = ask(server, "async", {})
    assert (bad.status_code, bad.json()) == (400, {"code": 400, "error": "from: must be an integer"})


def test_an_async_handlers_session(server):
    session = {SESSION: ask(server, "async", {"requestType": "NEW_SESSION"}).headers[SESSION]}
    assert [ask(server, "async", {"from": 0}, headers=session).json()["visits"] for _ in "12"] == [1, 2]
    unknown = ask(server, "async", {"from": 0}, headers={SESSION: "../../etc"})
    assert (unknown.status_code, unknown.json()["message"]) == (424, "Async Inference Failure")
