"""OpenAI's files and batches, with its own client."""

import json
import signal
import sqlite3

import openai
import pytest

from frontend.api.batches.store import BatchStore
from protocol.errors import LoadError
from tests.support import Server, wait_until

ROUTE = "/v1/completions"
ENDED = "completed", "failed", "cancelled"


def serve(folder, tiny_folder):
    return Server(tiny_folder, "--api-key", "one,two", settings={"batch_dir": folder, "option.max_num_seqs": 2})


def client_of(server, key="one"):
    server.http.headers["x-api-key"] = key
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_folder):
    with serve(tmp_path_factory.mktemp("batches"), tiny_folder) as server:
        yield server


def line(name, tokens=3, **more):
    body = {"prompt": f"Line {name}", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"custom_id": str(name), "method": "POST", "url": ROUTE, "body": body | more}


def start(client, lines, ending="\n", head=""):
    text = head + "".join((each if isinstance(each, str) else json.dumps(each)) + ending for each in lines)
    file = client.files.create(file=("../in.jsonl", text.encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=ROUTE, completion_window="24h", metadata={"a": "b"})


def ended(client, batch):
    return wait_until(lambda: (now := client.batches.retrieve(batch.id)).status in ENDED and now, 60)


def results(client, file_id):
    return [json.loads(each) for each in client.files.content(file_id).text.splitlines()]


def test_a_batch_answers_as_the_route_does_and_only_to_its_key(server):
    lines = [line(0), line(1, top_p=7), " ", line(2, stream=True)]
    stranger, client = client_of(server, "two"), client_of(server)
    batch = ended(client, start(client, lines, " \r\n", "\ufeff"))
    assert (batch.status, batch.metadata) == ("completed", {"a": "b"})
    assert batch.request_counts.model_dump() == {"total": 3, "completed": 2, "failed": 1}
    answers = {each["custom_id"]: each["response"]["body"]["choices"] for each in results(client, batch.output_file_id)}
    assert answers == {name: server.http.post(ROUTE, json=line(name)["body"]).json()["choices"] for name in "02"}
    (failure,) = results(client, batch.error_file_id)
    assert (failure["response"]["status_code"], failure["response"]["body"]["error"]["param"]) == (400, "top_p")

    assert [each.purpose for each in client.files.list(limit=1)] == ["batch_output", "batch_output", "batch"]
    assert (list(stranger.files.list()), list(stranger.batches.list())) == ([], [])
    for ask in (stranger.files.content, stranger.files.delete):
        with pytest.raises(openai.NotFoundError):
            ask(batch.output_file_id)
    assert client.files.delete(batch.output_file_id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.content(batch.output_file_id)
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


@pytest.mark.parametrize(
    ("lines", "code", "number"),
    [
        ([line(0), "{"], "invalid_json_line", 2),
        ([line(0), "", line(0)], "duplicate_custom_id", 3),
        ([line(0) | {"url": "/models"}], "invalid_url", 1),
        ([" "], "empty_file", None),
    ],
)
def test_a_bad_file_fails_with_its_line(server, lines, code, number):
    batch = start(client_of(server), lines)
    assert (batch.status, batch.errors.data[0].code, batch.errors.data[0].line) == ("failed", code, number)


def test_live_requests_go_first_and_a_cancelled_batch_keeps_what_is_done(server):
    client = client_of(server)
    batch = start(client, [line("short"), *(line(at, 8000) for at in range(6))])
    wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed and server.metric("QueueDepth") == 4)
    assert server.http.post(ROUTE, json=line("live")["body"]).is_success
    assert server.metric("QueueDepth") == 4
    assert client.batches.cancel(batch.id).status == "cancelling"
    assert [each["custom_id"] for each in results(client, ended(client, batch).output_file_id)] == ["short"]
    wait_until(server.is_at_rest)


def test_a_batch_is_whole_after_a_kill(tmp_path, tiny_folder):
    with serve(tmp_path, tiny_folder) as server:
        batch = start(client := client_of(server), [line(at, 60) for at in range(30)])
        client.files.delete(batch.input_file_id)
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        with pytest.raises(LoadError, match="another server uses"):
            BatchStore(tmp_path, 1)
        server.stop(signal.SIGKILL)
    with serve(tmp_path, tiny_folder) as server:
        batch = ended(client := client_of(server), batch)
        assert [each["custom_id"] for each in results(client, batch.output_file_id)] == list(map(str, range(30)))
        assert batch.request_counts.completed == 30 > server.log.count(f"id={batch.id}") > 0


def test_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "batches.sqlite").execute("PRAGMA user_version=2")
    with pytest.raises(LoadError, match="format 2"):
        BatchStore(tmp_path, 1)
