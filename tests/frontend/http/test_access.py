"""API keys, the limits on a request, and code that comes with a model."""

import json
import re
import shutil

import httpx
import openai
import pytest

from frontend.api.app import route_table
from tests.support import HANDLERS, ROLLSERVE, Server

RED, BLUE = ({"Authorization": f"Bearer {key}"} for key in ("red-key", "blue-key"))
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
LIMITS = {
    "max_json_depth": 8,
    "max_json_values": 500,
    "option.max_prompt_tokens": 300,
    "option.max_n": 130,
    "option.max_stop_sequences": 2,
    "option.max_stop_length": 5,
    "option.max_logprobs": 25,
}


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, "--api-key", "red-key", "--api-key", "blue-key", settings=LIMITS) as server:
        server.http.headers.update(RED)
        yield server


@pytest.mark.parametrize(
    "authorization", [None, "Bearer", "Bearer red-ke", "Bearer red-keyy", "Basic red-key", "red-key"]
)
def test_every_route_but_health_and_the_pages_files_needs_the_key(server, tiny_folder, authorization):
    open_paths = set()
    with httpx.Client(base_url=server.url, headers={"Authorization": authorization} if authorization else {}) as http:
        for route in route_table():
            for method in route.methods:
                reply = http.request(method, re.sub(r"{\w+}", tiny_folder.name, route.path_format))
                if (reply.status_code, reply.headers.get("www-authenticate")) != (401, "Bearer"):
                    open_paths.add((method.replace("HEAD", "GET"), route.path))
        assert http.get("/no/such/route").status_code == 401
    files = (
        "style.css",
        "icon.svg",
        "main.js",
        "server.js",
        "playground.js",
        "requests.js",
        "transcript.js",
        "dashboard.js",
    )
    probes = "/ping", "/live", "/health", "/", "/v2/health/live", "/v2/health/ready"
    readable = *probes, "/ui", *(f"/ui/{name}" for name in files)
    assert open_paths == {("POST", "/ping"), *(("GET", path) for path in readable)}


def test_openais_client_with_either_key_and_a_wrong_one(server):
    for key in ("red-key", "blue-key"):
        assert openai.OpenAI(base_url=f"{server.url}/v1", api_key=key).models.list().data
    with pytest.raises(openai.AuthenticationError) as caught:
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="green-key").models.list()
    assert caught.value.code == "invalid_api_key"
    assert "-key" not in server.log


@pytest.mark.parametrize(
    ("path", "body"), [("/invocations", {"inputs": " cat" * 200}), ("/v1/completions", {"prompt": " dog" * 200})]
)
def test_keys_share_no_cached_prefix(server, path, body):
    def cached_tokens(headers):
        before = server.metric("PrefixCacheHitTokens_total")
        assert server.http.post(path, json=body, headers=headers).status_code == 200
        return server.metric("PrefixCacheHitTokens_total") - before

    forged = BLUE | {"cache_tenant": "1", "X-Amzn-SageMaker-Custom-Attributes": "cache_tenant=1;CACHE_TENANT=1"}
    assert [cached_tokens(headers) for headers in (RED, forged, RED, BLUE)] == [0, 0, 199, 199]


def test_keys_from_the_environment_reach_no_handler_and_open_management():
    command = ROLLSERVE, "serve", "--port", "0", "--host", "0.0.0.0"
    with Server(HANDLERS / "plain", env={"ROLLSERVE_API_KEY": "red-key, blue-key"}, command=command) as server:
        assert server.invoke({}).status_code == 401
        assert "blue-key" not in str(server.invoke({}, headers=BLUE).json()["properties"])
        assert "ROLLSERVE_API_KEY" not in server.workers[0].environ()
        assert server.http.get("/models", headers=BLUE).status_code == 200
        outside = server.http.post("/models", headers=BLUE, json={"url": str(HANDLERS / "rolling")})
        assert (outside.status_code, "allowed_model_dirs" in outside.text) == (403, True)


def test_a_blank_key_stops_the_start():
    assert "--api-key: a key must be" in Server(HANDLERS / "plain", "--api-key", "").failure()


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("path", "body", "field", "most", "too_much", "key"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, *case)
        for case in (
            ("x", nested(7), nested(8), "max_json_depth"),
            ("x", [0] * 496, [0] * 497, "max_json_values"),
            ("prompt", " cat" * 300, " cat" * 301, "option.max_prompt_tokens"),
            ("n", 130, 131, "option.max_n"),
            ("stop", ["a", "b"], ["a", "b", "c"], "option.max_stop_sequences"),
            ("stop", "abcde", "abcdef", "option.max_stop_length"),
            ("logprobs", 25, 26, "option.max_logprobs"),
        )
    ]
    + [
        ("/v1/chat/completions", CHAT | {"logprobs": True}, "top_logprobs", 25, 60000, "option.max_logprobs"),
        ("/invocations", CHAT | {"logprobs": True}, "top_logprobs", 25, 26, "option.max_logprobs"),
        ("/invocations", CHAT, "x", nested(7), nested(8), "max_json_depth"),
        ("/invocations", CHAT, "x", [0] * 400, [0] * 500, "max_json_values"),
        ("/invocations", {}, "inputs", " cat" * 300, " cat" * 301, "option.max_prompt_tokens"),
        ("/invocations", {"inputs": "Hi"}, "parameters", {"best_of": 2}, {"best_of": 10**9}, "option.max_n"),
        (
            "/invocations",
            {"inputs": "Hi"},
            "parameters",
            {"stop": "a"},
            {"stop": [*"abc"]},
            "option.max_stop_sequences",
        ),
    ],
)
def test_each_limit_can_be_set_and_is_named(server, path, body, field, most, too_much, key):
    assert server.http.post(path, json=body | {field: most}).status_code == 200
    refused = server.http.post(path, json=body | {field: too_much})
    assert (refused.status_code, f"({key})" in refused.text) == (424 if path == "/invocations" else 400, True)


def test_a_models_own_code_does_not_run_unasked(tmp_path, tiny_folder):
    folder, evidence = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "ran"
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "custom.py").write_text(f"open({str(evidence)!r}, 'w')")
    assert "option.trust_remote_code" in Server(folder).failure()
    assert not evidence.exists()
