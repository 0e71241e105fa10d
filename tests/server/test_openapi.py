"""Whatever schemathesis makes of our OpenAPI document, the server never answers 500."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import Server

EXAMPLES = 25


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, settings={"option.max_model_len": 64, "option.max_n": 4}) as server:
        yield server


def confine(case, folder, model):
    """A made-up URL must not be fetched, and only inference may find the model."""
    for fields in (case.query, case.body):
        if isinstance(fields, dict) and "url" in fields:
            fields["url"] = str(folder / "nothing")
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = model
    if case.path.endswith(("/predictions/{name}", "/invoke")):
        case.path_parameters = {"name": model}


def test_no_request_gives_a_server_error(server, tmp_path, tiny_folder):
    document = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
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
        served.update([operation.label] * (reply.status_code == 200))

    for result in document.get_all_operations():
        # The other methods of a route with several differ in nothing.
        if (operation := result.ok()).method in ("post", "get") or operation.path.startswith("/models"):
            fuzz(operation)
    assert served >= {"POST /invocations", "POST /v1/completions", "POST /v1/chat/completions"}
    assert "Traceback" not in server.log
    assert server.metric("WorkerRestarts_total") == server.metric("ResumedRequests_total") == 0
