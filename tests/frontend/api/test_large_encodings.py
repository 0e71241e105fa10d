"""Large requests to encoders: beside others, without their client, and after a crash."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import safetensors.numpy

from tests.support import MINILM, RERANKER, Server, model_folder, wait_until, write_model

LONG = "cat " * 300
TEXTS = [f"Sentence {index}, é🦉 " + "and more " * (index % 40) for index in range(60)]
PAIRS = [{"text": "Which?", "text_pair": text} for text in TEXTS[:11]]
CSV = {"content-type": "text/csv"}
WHOLE = {"handler": "handle"}  # with this header, the handler gets the body as it is


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(model_folder(MINILM), models / "embedder")
    write_model(models / "reranker", model_id=RERANKER)
    return models


@pytest.fixture(scope="module")
def server(models):
    settings = {"job_queue_size": 4, "max_total_request_size": 2**24, "maxWorkers": 1}
    env = {"ALLOW_REQUEST_HANDLER_OVERRIDE": "true", "OMP_NUM_THREADS": "1"}
    with Server(models / "embedder", models / "reranker", settings=settings, env=env) as server:
        yield server


def post(server, path, **body):
    return server.http.post(path, json=body)


@contextlib.contextmanager
def waiting(server, path, body):
    """A request that is in the queue for all of the block. Then its client leaves."""
    before = server.metric("QueueDepth")
    with server.raw_request(path, body):
        wait_until(lambda: server.metric("QueueDepth") > before + 100, 60)
        yield


def test_large_requests_leave_room_and_turns_for_others(server):
    large, medium = {"input": [[4937] * 256] * 2048}, {"inputs": [LONG] * 8}
    with waiting(server, "/v1/embeddings", large), waiting(server, "/v1/embeddings", large):
        assert post(server, "/embed", inputs="cat").status_code == post(server, "/embed", **medium).status_code == 200
        assert server.metric("QueueDepth") > 900

        # Memory is what limits them, and only them.
        refused = post(server, "/v1/embeddings", **large)
        assert (refused.status_code, "max_total_request_size" in refused.text) == (503, True)
        assert post(server, "/embed", inputs="cat").status_code == 200
    wait_until(server.is_at_rest)


@pytest.mark.parametrize(
    ("name", "words", "path", "small"),
    [("embedder", 254, "/embed", {"inputs": "a"}), ("reranker", 32, "/rerank", {"query": "a", "texts": ["b"]})],
)
def test_a_large_invocation_takes_turns_and_ends_with_its_client(server, name, words, path, small):
    before = server.metric("RequestLatency_count")
    with waiting(server, f"/invocations?model_name={name}", {"inputs": ["cat " * words] * 1024}):
        assert post(server, path, **small).status_code == 200
    wait_until(server.is_at_rest)
    assert server.metric("RequestLatency_count") - before < 128  # jobs that began, of 256


@pytest.mark.parametrize(
    ("name", "status", "request_"),
    [
        ("embedder", 200, {"json": {"inputs": TEXTS}}),
        ("embedder", 200, {"json": [LONG, "a"]}),
        ("embedder", 200, {"content": b"\xef\xbb\xbfa cat", "headers": {"content-type": "text/plain"}}),
        ("embedder", 200, {"content": b'id, inputs\r\n1,a\r\n\r\n2,"b,\nc"', "headers": CSV}),
        ("embedder", 424, {"content": b"inputs\na,b", "headers": CSV}),
        ("embedder", 424, {"content": b"inputs" + b"\na" * 3000, "headers": CSV}),
        ("embedder", 424, {"json": {"inputs": ["a", ""]}}),
        ("embedder", 424, {"json": {"inputs": ["a"] * 2049}}),
        ("embedder", 424, {"json": {"inputs": "a", "parameters": []}}),
        ("embedder", 424, {"content": b"{"}),
        ("reranker", 200, {"json": {"inputs": PAIRS}}),
        ("reranker", 200, {"json": {"inputs": TEXTS[:11], "parameters": {"batch_size": 3, "top_k": 1}}}),
        ("reranker", 424, {"json": {"inputs": ["a"] * 2049}}),
        ("reranker", 424, {"json": {"inputs": [*TEXTS[:9], LONG * 2]}}),
    ],
)
def test_an_invocation_gets_the_handlers_own_bytes(server, name, status, request_):
    ours, whole = (
        server.http.post(f"/predictions/{name}", **request_ | {"headers": request_.get("headers", {}) | more})
        for more in ({}, WHOLE)
    )
    assert (ours.status_code, ours.content) == (status, whole.content)
    for header in ("content-type", "x-truncated-inputs"):
        assert ours.headers.get(header) == whole.headers.get(header)


@pytest.mark.parametrize("body", [{"inputs": TEXTS}, {"inputs": "a", "parameters": []}], ids=["translated", "whole"])
def test_an_invocation_is_computed_again_after_a_crash(server, body):
    expected = post(server, "/predictions/embedder", **body).content
    worker = next(each for each in server.workers if each.cwd().endswith("embedder"))
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, server, "/predictions/embedder", **body)
        try:
            wait_until(lambda: server.metric("RunningRequests"))
        finally:
            worker.kill()
        assert reply.result().content == expected


def test_a_users_code_sees_each_request_once_and_its_encoder_stops_with_the_client(server, tmp_path):
    code = """
        import os
        from djl_python import huggingface
        from djl_python.huggingface import ROLLSERVE_CAPABILITIES

        def handle(inputs):
            if not inputs.is_empty() and inputs.get_as_json()["inputs"] == "exit":
                os._exit(1)
            output = huggingface.handle(inputs)
            print("The wrapper got", output.code, flush=True)
            return output.add_property("x-seen", "yes")
    """
    folder = write_model(tmp_path / "wrapped", code, model_id=MINILM)
    assert server.http.post("/models", params={"url": str(folder), "model_name": "wrapped"}).is_success
    try:
        assert post(server, "/predictions/wrapped", inputs="cat").headers["x-seen"] == "yes"
        with server.raw_request("/predictions/wrapped", {"inputs": [LONG] * 256}):
            wait_until(lambda: server.metric("RunningRequests"))
        wait_until(lambda: "The wrapper got 499" in server.log)
        assert post(server, "/predictions/wrapped", inputs="exit").status_code == 503
        assert server.metrics()["ResumedRequests_total", "wrapped"] == 0
    finally:
        server.http.delete("/models/wrapped")


def test_a_cut_input_is_told_in_a_header_the_log_and_a_metric(server):
    before, fits = server.metric("TruncatedInputs_total"), "cat " * 254
    cut = [
        post(server, "/v1/embeddings", input=[LONG, fits, "cat" + " " * 9000 + "dog"]),
        post(server, "/v1/embeddings", input=[[4937] * 257, [4937] * 256, [4937] * 300]),
        post(server, "/embed", inputs=[LONG, LONG]),
        post(server, "/similarity", inputs={"source_sentence": LONG, "sentences": ["a", LONG]}),
        post(server, "/rerank", query=LONG, texts=[LONG, "a", LONG]),
        post(server, "/predict", inputs=[[LONG * 2], [LONG, LONG]]),
        post(server, "/predictions/embedder", inputs=[LONG, LONG]),
        server.http.post("/predictions/embedder", json=[LONG, LONG], headers=WHOLE),
    ]
    assert [reply.headers["x-truncated-inputs"] for reply in cut] == ["2"] * 8
    assert "x-truncated-inputs" not in post(server, "/v1/embeddings", input=fits).headers
    assert server.metric("TruncatedInputs_total") - before == 16
    assert 0 < server.log.count("too long for 'embedder'") < 6


def test_a_long_text_is_returned_whole(server):
    text = 'é"\n🦉' * 50_000
    assert post(server, "/rerank", query="a", texts=[text], return_text=True).json()[0]["text"] == text


def test_embed_all_gives_the_states_that_are_pooled(server):
    texts = [LONG, *TEXTS[:3], LONG, LONG, LONG, LONG]
    states = post(server, "/embed_all", inputs=texts).json()
    tokens = post(server, "/tokenize?model_name=embedder", inputs=texts).json()
    assert list(map(len, states)) == [min(256, len(each)) for each in tokens]
    pooled = post(server, "/embed", inputs=texts, normalize=False).json()
    np.testing.assert_allclose([np.mean(each, 0) for each in states], pooled, atol=1e-5)
    assert post(server, "/embed_all", inputs=texts[1]).json() == states[1:2]
    assert post(server, "/embed_all?model_name=reranker", inputs="a").status_code == 424


def test_decode_undoes_tokenize_and_embeddings_has_two_paths(server):
    texts = ["a cat", *["dog " * 2000 + "end"] * 6]
    tokens = post(server, "/tokenize?model_name=embedder", inputs=texts).json()
    ids = [[token["id"] for token in each] for each in tokens]
    assert post(server, "/decode?model_name=embedder", ids=ids).json() == texts
    assert post(server, "/decode?model_name=embedder", ids=ids[0], skip_special_tokens=False).json() == [
        "[CLS] a cat [SEP]"
    ]
    assert post(server, "/embeddings", input="a").content == post(server, "/v1/embeddings", input="a").content


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/decode", {"ids": "a"}, "ids: must be a list of token ids"),
        ("/decode", {"ids": [30522]}, "outside the vocabulary"),
        ("/decode", {"ids": [[1]] * 33}, "option.max_client_batch_size"),
        ("/decode", {"ids": [1] * 8193}, "the limit is 8192"),
        ("/embed_all", {"inputs": ["a"] * 33}, "option.max_client_batch_size"),
        ("/embed_all", {"inputs": LONG, "truncate": False}, "302 tokens"),
    ],
)
def test_errors(server, path, body, cause):
    reply = post(server, f"{path}?model_name=embedder", **body)
    assert (reply.status_code, cause in reply.json()["error"]) == (422, True)


def test_a_reload_to_weights_that_are_not_finite_fails(server, models):
    before, file = post(server, "/embed", inputs="a").json(), models / "embedder/model.safetensors"
    weights = safetensors.numpy.load_file(file)
    name = "encoder.layer.5.output.dense.bias"
    sound = file.rename(models / "sound")
    safetensors.numpy.save_file(weights | {name: weights[name] * np.nan}, file)
    try:
        reply = server.http.post("/models/embedder/reload")
    finally:
        sound.replace(file)
    assert (reply.is_success, "not finite" in reply.text) == (False, True)
    assert post(server, "/embed", inputs="a").json() == before


@pytest.mark.parametrize(
    ("capability", "prefix", "rolling_batch"),
    [("typed_requests", "", "disable"), ("typed_requests", "async ", "auto"), ("encodings", "", "auto")],
)
def test_a_capability_that_no_batcher_serves_fails_the_load(server, tmp_path, capability, prefix, rolling_batch):
    code = f"""
        from djl_python import Output

        ROLLSERVE_CAPABILITIES = [{capability!r}]

        {prefix}def handle(inputs):
            return Output().add(dict(kind="embedding", width=1, max_model_len=2, vocab_size=2), "encoder_info")
    """
    folder = write_model(tmp_path / "odd", code, rolling_batch=rolling_batch)
    message = server.http.post("/models", params={"url": str(folder)}).json()["message"]
    assert f"lists {capability!r} in ROLLSERVE_CAPABILITIES" in message
