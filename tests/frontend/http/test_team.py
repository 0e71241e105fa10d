"""Keys with names and limits, and what is told of each request: in the log, the metrics and traces."""

import contextlib
import http.server
import json
import signal
import threading
import time

import openai
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from typer.testing import CliRunner

from frontend.cli.commands import app
from frontend.config.keys import KeysFile
from protocol.errors import LoadError
from tests.support import HANDLERS, Server, wait_until

KEYS = {
    "ann": [],
    "bob": [],
    "narrow": ["--model", "pla*"],
    "single": ["--max-concurrent", "1"],
    "frugal": ["--tokens-per-minute", "60"],
    "scraper": ["--role", "metrics"],
    "root": ["--role", "admin"],
}
SHORT = {"model": "tiny", "prompt": "a secret", "max_tokens": 4, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 8000, "stream": True}
VERSION_1 = '{"format_version": 1,\n"keys": [{"name": "a", "sha256": "%s", "role": "admin", "models": ["*"]}]}' % (
    "0" * 64
)


def edit_keys(file, *arguments):
    return CliRunner().invoke(app, ["keys", *arguments, "--file", str(file)])


@pytest.fixture(scope="module")
def collector():
    """What it gets over OTLP, by path."""
    received = {"/v1/traces": [], "/v1/metrics": []}

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received[self.path].append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        collector.received = received
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_folder, collector):
    file = tmp_path_factory.mktemp("keys") / "keys.json"
    keys = {name: edit_keys(file, "add", name, *flags).stdout.strip() for name, flags in KEYS.items()}
    settings = {"keys_file": file, "request_log": "json", "job_queue_size": 4}
    settings |= {
        f"{tiny_folder}:option.{key}": each for key, each in (("served_model_name", "tiny"), ("max_num_seqs", 4))
    }
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    environment |= {"OTEL_BSP_SCHEDULE_DELAY": "100", "OTEL_METRIC_EXPORT_INTERVAL": "500"}
    with Server(tiny_folder, HANDLERS / "plain", "--api-key", "old", settings=settings, env=environment) as server:
        server.keys, server.file = keys | {"old": "old"}, file
        server.http.headers["x-api-key"] = keys["scraper"]
        yield server


def ask(server, name, path="/v1/completions", body=SHORT, method="POST", **headers):
    return server.http.request(method, path, json=body, headers={"x-api-key": server.keys[name]} | headers)


@contextlib.contextmanager
def running(server, name, count):
    """Long requests whose replies are read and dropped."""
    leaving = threading.Event()

    def run():
        with server.http.stream(
            "POST", "/v1/completions", json=LONG, headers={"x-api-key": server.keys[name]}
        ) as reply:
            next((None for _ in reply.iter_raw() if leaving.is_set()), None)

    threads = [threading.Thread(target=run) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: server.metric("RunningRequests") + server.metric("QueueDepth") == count)
        yield
    finally:
        leaving.set()
        for thread in threads:
            thread.join()
        wait_until(server.is_at_rest)


def logged(server, request_id):
    lines = wait_until(lambda: [line for line in server.log.splitlines() if json.dumps(request_id) in line])
    (entry,) = map(json.loads, lines)
    return entry


def test_roles(server):
    routes = [("POST", "/v1/completions"), ("GET", "/metrics"), ("GET", "/models"), ("GET", "/ping")]
    statuses = {
        name: [
            ask(server, name, path, SHORT if method == "POST" else None, method).status_code for method, path in routes
        ]
        for name in ("ann", "scraper", "root", "old")
    }
    assert statuses == {
        "ann": [200, 403, 403, 200],
        "scraper": [403, 200, 403, 200],
        "root": [200] * 4,
        "old": [200] * 4,
    }
    assert not any(key in server.file.read_text() + server.log for name, key in server.keys.items() if name != "old")


def test_a_key_sees_and_uses_only_its_models(server):
    assert ask(server, "narrow", "/predictions/plain", "a").status_code == 201
    for path in ("/v1/completions", "/predictions/tiny", "/tokenize", "/api/show", "/v2/models/tiny/infer"):
        assert ask(server, "narrow", path, SHORT | {"inputs": []}).status_code == 403, path
    for path in ("/v1/models", "/api/tags", "/ui/state"):
        assert "tiny" not in ask(server, "narrow", path, None, "GET").text
        assert "tiny" in ask(server, "ann", path, None, "GET").text
    assert [each["name"] for each in ask(server, "narrow", "/api/ps", None, "GET").json()["models"]] == ["plain"]


def test_limits(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.keys["single"], max_retries=0)
    with running(server, "single", 1):
        with pytest.raises(openai.RateLimitError, match="its limit is 1"):
            client.completions.create(model="tiny", prompt="a")
        assert ask(server, "ann").is_success
    assert ask(server, "single").is_success

    assert ask(
        server,
        "frugal",
        "/predictions/tiny",
        {"inputs": "a b", "parameters": {"max_new_tokens": 59, "ignore_eos": True}},
    ).is_success
    refusal = ask(server, "frugal")
    assert (refusal.status_code, refusal.headers["retry-after"] in ("1", "2")) == (429, True)
    time.sleep(int(refusal.headers["retry-after"]))
    assert ask(server, "frugal").is_success


def test_a_key_that_fills_the_batch_and_the_queue_keeps_no_other_waiting(server):
    with running(server, "bob", 8):
        assert ask(server, "bob").status_code == 503
        gauges = server.metrics()
        assert (gauges["vllm:num_requests_running", "tiny"], gauges["vllm:num_requests_waiting", "tiny"]) == (4, 4)
        assert 0 < gauges["vllm:kv_cache_usage_perc", "tiny"] < 1
        assert ask(server, "ann").is_success
        assert server.metric("QueueDepth") == 4  # none of the first key's had to end for it


def test_the_log_and_the_usage(server):
    def used():
        return [
            server.metrics().get(("KeyTokens_total", "root", kind, "tiny"), 0) for kind in ("input", "cached", "output")
        ]

    before, prompt = used(), "A secret. " * 20
    usage = ask(server, "root", body=SHORT | {"prompt": prompt}).json()["usage"]
    raw = {"inputs": prompt, "parameters": {"max_new_tokens": 4, "ignore_eos": True}}
    ask(server, "root", "/predictions/tiny", raw, **{"x-request-id": 'a "b"'})
    entry = logged(server, 'a "b"')
    expected = {"key": "root", "model": "tiny", "route": "/predictions/tiny", "status": 200, "finish_reason": "length"}
    assert entry.items() >= (expected | {"input_tokens": usage["prompt_tokens"], "output_tokens": 4}).items()
    assert entry["cached_tokens"] >= 32
    assert 0 <= entry["queue_ms"] < entry["first_token_ms"] <= entry["total_ms"]
    grown = [after - each for after, each in zip(used(), before, strict=True)]
    assert grown == [2 * usage["prompt_tokens"], entry["cached_tokens"], 8]
    server.http.post("/v1/completions", headers={"x-api-key": "wrong", "x-request-id": "stranger"})
    assert (logged(server, "stranger")["status"], "ecret" in server.log) == (401, False)


def received(collector, kind, path, field, inner, items):
    messages = map(kind.FromString, list(collector.received[path]))
    scopes = (scope for message in messages for each in getattr(message, field) for scope in getattr(each, inner))
    return [item for scope in scopes for item in getattr(scope, items)]


def span_of(collector, trace_id):
    """And its attributes."""
    kinds = ExportTraceServiceRequest, "/v1/traces", "resource_spans", "scope_spans", "spans"
    (span,) = wait_until(lambda: [each for each in received(collector, *kinds) if each.trace_id.hex() == trace_id])
    return span, {each.key: each.value.ListFields()[0][1] for each in span.attributes}


def test_spans_and_histograms(server, collector):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "a secret"}], "max_tokens": 3, "stream": True}
    parent = f"00-{'ab' * 16}-{'cd' * 8}-01"
    reply = ask(server, "ann", "/v1/chat/completions", chat | {"ignore_eos": True}, traceparent=parent)
    span, values = span_of(collector, "ab" * 16)
    assert f'"{values["gen_ai.response.id"]}"' in reply.text
    assert server.url == f"http://{values['server.address']}:{values['server.port']}"
    assert (span.name, span.parent_span_id.hex(), span.kind) == ("chat tiny", "cd" * 8, span.SPAN_KIND_SERVER)
    assert values["gen_ai.request.max_tokens"] == values["gen_ai.usage.output_tokens"] == 3
    assert b"secret" not in b"".join(collector.received["/v1/traces"])
    wanted = {f"gen_ai.server.{name}" for name in ("request.duration", "time_to_first_token", "time_per_output_token")}
    kinds = ExportMetricsServiceRequest, "/v1/metrics", "resource_metrics", "scope_metrics", "metrics"
    wait_until(lambda: {each.name for each in received(collector, *kinds)} >= wanted)


def test_spans_hold_text_on_request(tiny_folder, collector):
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    environment |= {"OTEL_BSP_SCHEDULE_DELAY": "100", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}

    def traced(digit, path, **body):
        reply = server.http.post(path, json=body, headers={"traceparent": f"00-{digit * 32}-{'cd' * 8}-01"}).json()
        _, values = span_of(collector, digit * 32)
        assert values["gen_ai.response.id"] == reply["id"]
        return reply, *(json.loads(values[f"gen_ai.{side}.messages"]) for side in ("input", "output"))

    with Server(tiny_folder, env=environment) as server:
        reply, asked, answers = traced("1", "/v1/completions", prompt="One", max_tokens=5, n=2, ignore_eos=True)
        assert asked == [{"role": "user", "parts": [{"type": "text", "content": "One"}]}]
        assert [each["parts"][0]["content"] for each in answers] == [each["text"] for each in reply["choices"]]

        use = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": "two"}
        history = [
            {"role": role, "content": each} for role, each in (("user", "Hi"), ("assistant", [use]), ("user", [result]))
        ]
        tools = {
            "tools": [
                {"name": "f", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}}
            ]
        }
        _, asked, (answer,) = traced(
            "2", "/v1/messages", messages=history, max_tokens=200, tool_choice={"type": "tool", "name": "f"}, **tools
        )
        assert [each["parts"] for each in asked[1:]] == [
            [{"type": "tool_call", "id": "c", "name": "f", "arguments": {"a": 1}}],
            [{"type": "tool_call_response", "id": "c", "response": "two"}],
        ]
        assert [(each["name"], json.loads(each["arguments"])) for each in answer["parts"]] == [("f", {})]


def test_sighup_reads_the_keys_again(server):
    def reload(sign):
        seen = server.log.count(sign)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.log.count(sign) > seen)

    edit_keys(server.file, "rm", "bob")
    edit_keys(server.file, "set", "narrow", "--model", "tiny")
    server.keys["new"] = edit_keys(server.file, "add", "new").stdout.strip()
    reload("keys from")
    assert [ask(server, name).status_code for name in ("bob", "narrow", "new", "old")] == [401, 200, 200, 200]
    server.file.write_text("{")
    reload("The keys stay as they were")
    assert ask(server, "new").is_success


def test_the_file_and_its_commands(tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbf" + VERSION_1.replace("\n", " \r\n").encode())
    assert KeysFile.read(file).model_dump(exclude_none=True) == json.loads(VERSION_1)
    for arguments, cause in ((["add", "a"], "already"), (["add", "b c"], "name"), (["rm", "b"], "no key 'b'")):
        result = edit_keys(file, *arguments)
        assert (result.exit_code, cause in result.stderr) == (1, True)
    edit_keys(file, "set", "a", "--max-concurrent", "2")
    assert edit_keys(file, "list").stdout.splitlines()[1].split() == ["a", "admin", "*", "2", "-"]
    file.write_text(VERSION_1.replace('"role"', '"roll"'))
    with pytest.raises(LoadError, match=r"keys\.0\.roll"):
        KeysFile.read(file)
