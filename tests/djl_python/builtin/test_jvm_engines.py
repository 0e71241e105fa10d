"""Folders for DJL's OnnxRuntime and Rust engines, and reranking on DJL's routes."""

import math
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer

from djl_python.builtin.tasks import choose_task
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import Options
from protocol.errors import LoadError
from tests.support import MINILM, RERANKER, SENTIMENT, Server, model_folder, write_model

TABLE = np.random.default_rng(0).normal(size=(30522, 4)).astype(np.float32)
QUERY, TEXTS = "How many people live in Berlin?", ["Cats purr.", "Berlin has 3.5 million inhabitants."]


def save_onnx(folder):
    """As DJL's converter leaves it, with no config.json. Each token's state is a row of a table."""
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["b", "t"]) for name in ("input_ids", "attention_mask")
    ]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["b", "t", 4])
    node = helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])
    graph = helper.make_graph([node], "table", inputs, [output], [numpy_helper.from_array(TABLE, "table")])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 14)]), folder / "m.onnx")
    shutil.copy(model_folder(MINILM) / "tokenizer.json", folder)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("jvm")
    save_onnx(write_model(root / "onnx", keys={"engine": "OnnxRuntime", "normalize": "false", "batch_size": 32}))
    url = f"djl://ai.djl.huggingface.rust/{MINILM}"
    write_model(root / "rust", model_id=url, task="text_embedding", keys={"engine": "Rust"})
    write_model(root / "ranker", model_id=RERANKER, task="text_embedding", keys={"engine": "Rust", "reranking": "true"})
    with Server(*root.iterdir()) as server:
        yield server


def test_an_onnx_file_is_pooled_by_the_mean(server):
    ids = Tokenizer.from_file(str(model_folder(MINILM) / "tokenizer.json")).encode(QUERY).ids
    expected = TABLE[[token for token in ids if token]].mean(0)
    vector = server.http.post("/predictions/onnx", json={"inputs": QUERY}).json()
    assert vector == pytest.approx(expected, abs=1e-6)
    assert server.http.post("/predictions/onnx", json=[TEXTS[1], QUERY]).json()[1] == vector


def test_a_text_gets_a_flat_vector_and_a_list_gets_a_list(server):
    usual = server.http.post("/v1/embeddings", json={"model": "rust", "input": QUERY}).json()["data"][0]["embedding"]
    plain = {"content": QUERY, "headers": {"content-type": "text/plain"}}
    for request in ({"json": {"inputs": QUERY}}, {"json": {"text": QUERY}}, plain):
        assert server.http.post("/predictions/rust", **request).json() == pytest.approx(usual, abs=1e-7)
    assert np.shape(server.http.post("/predictions/rust", json={"inputs": [QUERY]}).json()) == (1, 384)


def test_reranking(server):
    def ask(**request):
        return server.http.post("/predictions/ranker", **request).json()

    ranked = server.http.post("/rerank", json={"query": QUERY, "texts": TEXTS, "raw_scores": True}).json()
    scores = ask(json={"query": QUERY, "texts": TEXTS})
    assert [each["index"] for each in ranked] == [1, 0]
    assert scores == [[pytest.approx(1 / (1 + math.exp(-each["score"])))] for each in reversed(ranked)]
    assert ask(json=[{"text": QUERY, "text_pair": TEXTS[0]}, {"key": QUERY, "value": TEXTS[1]}]) == scores
    pair = {"text": QUERY, "text_pair": TEXTS[1]}
    assert ask(json=pair) == ask(data=pair) == scores[1]
    assert ask(json={"inputs": pair})["score"] == pytest.approx(scores[1][0], abs=1e-4)
    for body, cause in (({"text": "a"}, "text_pair"), ({"query": "a", "texts": []}, "texts"), (["a"], "Each pair")):
        assert cause in ask(json=body)["error"]


def test_a_task_that_needs_a_java_translator_is_refused():
    with pytest.raises(LoadError, match="for text-classification; set engine=Python"):
        choose_task(Options(engine="Rust"), Checkpoint(model_folder(SENTIMENT)))
