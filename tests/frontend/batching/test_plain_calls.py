"""Handlers that take a whole request in one call."""

import json

import pytest

from tests.support import HANDLERS, Server


@pytest.fixture(scope="module")
def server():
    with Server(HANDLERS / "plain", settings={"option.predict_timeout": 2, "max_request_size": 1000}) as server:
        yield server


def test_status_headers_and_properties(server):
    reply = server.invoke({}, headers={"X-Tag": "t", "batch_size": "2", "model_dir": "/elsewhere"})
    assert (reply.status_code, reply.headers["x-note"]) == (201, "a  Set-Cookie: b")
    properties = reply.json()["properties"]
    assert (properties["x-tag"], properties["model_dir"]) == ("t", str(HANDLERS / "plain"))
    assert properties["requestId"] == reply.headers["x-request-id"]
    assert not {"batch_size", "predict_timeout"} & properties.keys()


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [("nothing", 204, ""), ("wrong type", 424, "not str"), ("raise", 424, "boom"), ("memory", 507, "MemoryError")],
)
def test_results_that_are_no_output(server, command, status, text):
    reply = server.invoke(command)
    assert (reply.status_code, text in reply.text) == (status, True)


def test_a_call_with_several_replies(server):
    assert server.invoke("stream").text == '{"outputs": "a"}\n{"outputs": "é"}\n'
    lines = [json.loads(line) for line in server.invoke("broken stream").iter_lines()]
    assert lines == [{"outputs": "a"}, {"outputs": "b"}, {"code": 424, "error": "the stream broke"}]


def test_a_disconnect_stops_an_endless_stream(server):
    with server.raw_request("/invocations", "endless stream") as connection:
        connection.recv(1)
    assert server.invoke({}).status_code == 201


def test_progress_keeps_a_long_call_alive(server):
    assert server.invoke({"busy": 2.5}).status_code == 201


def test_a_body_past_the_limit_is_refused_with_or_without_a_length(server):
    for content in (b"x" * 1001, iter([b"x" * 600] * 2)):
        reply = server.http.post("/invocations", content=content)
        assert (reply.status_code, "max_request_size" in reply.text) == (413, True)


def test_a_handler_that_declares_nothing_gets_openai_bodies_raw(server):
    assert server.http.post("/v1/completions", json={"prompt": 1}).status_code == 201


def test_a_browser_gets_a_page_about_the_api(server):
    assert "openapi.json" in server.http.get("/docs", headers={"Accept": "text/html"}).text
    assert "/v1/completions" in server.http.get("/openapi.json").json()["paths"]


def test_unknown_routes_and_models(server):
    assert server.http.get("/nowhere").json()["type"] == "ResourceNotFoundException"
    assert server.invoke({}, params={"model_name": "other"}).json()["type"] == "ModelNotFoundException"
