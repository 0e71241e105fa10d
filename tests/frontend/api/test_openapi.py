"""Whatever schemathesis makes of our OpenAPI document, the server never answers 500, and replies as documented."""

import os

import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support import MINILM, Server, sse_events

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 8))  # for each operation
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "logprobs": True, "top_logprobs": 1}
CALL = {"tools": [{"function": {"name": "nap"}}], "tool_choice": "required", "parallel_tool_calls": False}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
DETAILED = {"max_new_tokens": 2, "details": True, "top_n_tokens": 1, "do_sample": True}
# Random bodies seldom ask for everything at once.
RICH = [
    ("/generate", {"inputs": "A cat", "parameters": DETAILED | {"best_of": 2, "decoder_input_details": True}}),
    ("/generate_stream", {"inputs": "A cat", "parameters": DETAILED}),
    *(("/v1/completions", {"prompt": "A cat", "echo": True, "logprobs": 1} | more) for more in ({}, STREAM)),
    *(("/v1/chat/completions", CHAT | more) for more in ({}, STREAM, CALL, CALL | STREAM)),
    ("/v1/embeddings", {"input": ["a", "b"]}),
    ("/similarity", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}),
    *((f"/tokenize{query}", {"inputs": "a"}) for query in ("", f"?model_name={MINILM}")),
]


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, MINILM, settings={"option.max_model_len": 256, "option.max_n": 4}) as server:
        yield server


def confine(case, folder, model):
    """A made-up URL must not be fetched, and only inference may find a model."""
    for fields in (case.query, case.body):
        if isinstance(fields, dict) and "url" in fields:
            fields["url"] = str(folder / "nothing")
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]
    if case.path.endswith(("/predictions/{name}", "/invoke")):
        case.path_parameters = {"name": model}
    if case.path == "/invocations":
        case.query = {"model_name": model}


def test_no_request_gives_a_server_error_or_an_undocumented_reply(server, tmp_path, tiny_folder):
    document = schemathesis.openapi.from_url(f"{server.url}/docs")
    document.validate()
    served = set()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def fuzz(operation, data):
        modes = schemathesis.GenerationMode if operation.body else [schemathesis.GenerationMode.POSITIVE]
        case = data.draw(st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes]))
        confine(case, tmp_path, tiny_folder.name)
        reply = case.call()
        assert reply.status_code < 500 or "Model is not ready" in reply.text, (case.as_curl_command(), reply.text)
        if "event-stream" not in str(reply.headers.get("content-type")):
            case.validate_response(reply, checks=[response_schema_conformance])
        served.update([operation.label] * (reply.status_code == 200))

    for result in document.get_all_operations():
        # The other methods of a route with several differ in nothing.
        if (operation := result.ok()).method in ("post", "get") or operation.path.startswith("/models"):
            fuzz(operation)
    assert len({label for label in served if label.startswith("POST")}) > 3, served
    assert "Traceback" not in server.log
    assert server.metric("WorkerRestarts_total") == server.metric("ResumedRequests_total") == 0


@pytest.mark.parametrize(("path", "body"), RICH)
def test_full_replies_and_events_are_as_documented(server, path, body):
    document, reply = server.http.get("/openapi.json").json(), server.http.post(path, json=body)
    operation = document["paths"][path.partition("?")[0]]["post"]
    described = operation["responses"]["2XX"]["content"][reply.raise_for_status().headers["content-type"]]
    values = sse_events(reply.text) if "x-event-data" in described else [reply.json()]
    schemas = (
        operation["requestBody"]["content"]["application/json"]["schema"],
        described.get("x-event-data", described["schema"]),
    )
    asked, answered = (
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}) for schema in schemas
    )
    asked.validate(body)
    values = [value for value in values if value != "[DONE]"]
    assert values
    for value in values:
        answered.validate(value)
