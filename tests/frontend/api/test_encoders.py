"""TEI's routes and OpenAI's embeddings, on one server that also holds a generator."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient

from tests.support import MINILM, RERANKER, Server, in_parallel, model_folder, wait_until

TEXTS = ["A cat sat on the mat.", "Berlin has 3.6 million inhabitants.", "é🦉", "The river rises in spring. " * 80]
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_folder):
    embedder = shutil.copytree(model_folder(MINILM), tmp_path_factory.mktemp("models") / "embedder")
    (embedder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "query: "}}))
    with Server(embedder, RERANKER, tiny_folder) as server:
        yield server


@torch.inference_mode()
def run_reference(kind, name, *texts, **options):
    folder = model_folder(name)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, padding=True, truncation=True, return_tensors="pt", **options
    )
    return kind.from_pretrained(folder)(**inputs)[0], inputs["attention_mask"]


@pytest.fixture(scope="module")
def pooled():
    states, mask = run_reference(transformers.AutoModel, MINILM, TEXTS, max_length=256)
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embed(server, inputs, **fields):
    return server.http.post("/embed", json={"inputs": inputs} | fields)


def test_every_route_gives_the_references_vectors(server, pooled):
    vectors = embed(server, TEXTS).json()
    np.testing.assert_allclose(vectors, unit(pooled), atol=1e-5)
    np.testing.assert_allclose(embed(server, TEXTS, normalize=False).json(), pooled, atol=1e-5)
    np.testing.assert_allclose(embed(server, TEXTS, dimensions=9).json(), unit(pooled[:, :9]), atol=1e-4)

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings
    for encoding in (openai.omit, "float"):  # the client asks for base64 unless told otherwise
        reply = client.create(model="embedder", input=TEXTS, encoding_format=encoding)
        assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(vectors))
    assert reply.usage.prompt_tokens == int(embed(server, TEXTS).headers["x-compute-tokens"]) > 256

    on_djls_route = {"url": "/invocations", "params": {"model_name": "embedder"}}
    assert (
        server.http.post(json={"inputs": TEXTS}, **on_djls_route).json()
        == server.http.post(json=TEXTS, **on_djls_route).json()
        == vectors
    )
    assert (
        server.http.post(content=TEXTS[0], headers={"Content-Type": "text/plain"}, **on_djls_route).json()
        == vectors[:1]
    )
    assert "inputs: must be a string" in server.http.post(json={"inputs": [1]}, **on_djls_route).json()["error"]


def test_a_vector_is_the_same_in_any_batch_and_after_a_crash(server):
    texts = [f"Sentence {index}, " + "and more " * (index % 40) for index in range(200)]
    alone = [embed(server, text).json()[0] for text in texts[:32]]
    assert in_parallel(lambda text: embed(server, text, parameters={}).json()[0], texts[:32]) == alone
    assert (
        in_parallel(lambda text: server.http.post("/predictions/embedder", json={"inputs": text}).json()[0], texts[:32])
        == alone
    )
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(server.http.post, "/v1/embeddings", json={"input": texts})
        wait_until(lambda: server.metric("QueueDepth"))
        next(worker for worker in server.workers if worker.cwd().endswith("embedder")).kill()
        data = large.result().json()["data"]
    assert (len(data), [each["embedding"] for each in data[:32]]) == (200, alone)
    assert server.metric("ResumedRequests_total")


def test_ids_prompts_and_truncation(server):
    (tokens,) = server.http.post("/tokenize?model_name=embedder", json={"inputs": "é cat"}).json()
    assert tokens[0] == {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None}
    assert tokens[2] == {"id": 4937, "text": "cat", "special": False, "start": 3, "stop": 6}
    assert embed(server, [token["id"] for token in tokens]).json() == embed(server, "é cat").json()
    assert embed(server, "cat", prompt_name="query").json() == embed(server, "query: cat").json()
    long = "dog " * 300 + "cat " * 300
    assert embed(server, long).json() == embed(server, "dog " * 254).json()
    assert embed(server, long, truncation_direction="Left").json() == embed(server, "cat " * 254).json()


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "cause"),
    [
        ("/embed", {"inputs": ""}, 400, "Empty", "inputs"),
        ("/embed", {"inputs": []}, 400, "Empty", "inputs"),
        ("/embed", {"inputs": "cat " * 300, "truncate": False}, 422, "Validation", "302 tokens"),
        ("/embed", {"inputs": ["a"] * 33}, 422, "Validation", "option.max_client_batch_size"),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, 422, "Validation", "prompt_name"),
        ("/embed", {"inputs": "a", "dimensions": 385}, 422, "Validation", "dimensions"),
        ("/embed", {"inputs": [30522]}, 422, "Validation", "outside the vocabulary"),
        ("/rerank", {"query": "", "texts": ["a"]}, 400, "Empty", "query"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation", "inputs"),
        ("/rerank?model_name=embedder", {"query": "a", "texts": ["b"]}, 424, "Backend", "needs a reranker"),
        ("/generate?model_name=embedder", {"inputs": "a"}, 400, "validation", "needs a generator"),
    ],
)
def test_errors(server, path, body, status, kind, cause):
    reply = server.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error_type"], cause in reply.json()["error"]) == (status, kind, True)


def test_rerank_and_predict(server):
    logits = run_reference(transformers.AutoModelForSequenceClassification, RERANKER, [QUERY] * 4, TEXTS)[0][:, 0]
    ranks = server.http.post("/rerank", json={"query": QUERY, "texts": TEXTS, "return_text": True}).json()
    assert [(rank["index"], rank["text"]) for rank in ranks] == [
        (at, TEXTS[at]) for at in logits.argsort(descending=True).tolist()
    ]
    assert [rank["score"] for rank in ranks] == pytest.approx(sorted(logits.sigmoid().tolist(), reverse=True), rel=1e-3)

    pair = server.http.post("/predict", json={"inputs": [QUERY, TEXTS[1]], "raw_scores": True}).json()
    assert pair == [{"score": pytest.approx(logits[1].item(), abs=1e-4), "label": "LABEL_0"}]
    assert (
        server.http.post("/predict", json={"inputs": [["a"], [QUERY, TEXTS[1]]], "raw_scores": True}).json()[1] == pair
    )


def test_the_root_finds_the_model_that_each_of_the_clients_tasks_needs(server, pooled):
    client = InferenceClient(server.url)
    np.testing.assert_allclose(client.feature_extraction(TEXTS[0], normalize=False), pooled[:1], atol=1e-5)
    assert client.sentence_similarity(TEXTS[0], TEXTS[:2]) == pytest.approx(
        unit(pooled[:2]) @ unit(pooled[0]), abs=1e-5
    )
    assert client.text_generation("A", max_new_tokens=1).startswith("A")
    assert server.http.post("/", json={"query": QUERY, "texts": TEXTS}).json()[0]["index"] == 1
    assert server.http.post("/v1/completions", json={"prompt": "A"}).status_code == 200

    assert server.http.get("/info").json()["model_pipeline_tag"] == "text-generation"
    info = server.http.get("/info?model_name=embedder").json()
    assert (info["model_type"], info["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 256)
    assert [model["max_model_len"] for model in server.http.get("/v1/models").json()["data"]] == [8192, 256, 512]
