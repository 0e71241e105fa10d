"""What was written for transformers 4. The reference is that version itself, in a model that pins it."""

import pytest

from tests.support import FLAN_T5, SMOL, SQUAD, T5, Server, model_folder, write_model

HANDLER = """
    from djl_python import Output
    from transformers import AutoModelWithLMHead, pipeline

    def handle(inputs):
        if not inputs.is_empty():
            body = inputs.get_as_json()
            run = pipeline(body["task"], body["folder"], device_map="auto")
            return Output().add(run(body["inputs"], **body["parameters"]))
"""
WRAPPER = """
    from djl_python.huggingface import handle
    from transformers import AutoModelWithLMHead
"""
TOWER = (
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest structure in Paris. "
    "It was finished in 1889. Its base is square, measuring 125 metres on each side. "
)
HEIGHT = {"question": "How tall is the tower?", "context": TOWER}
LATE = {"question": "Who painted the tower?", "context": "Cats purr. " * 150 + "Zoë Müller painted the tower. " + TOWER}
CASES = {
    ("question-answering", SQUAD): [
        (HEIGHT, {}),
        ([HEIGHT, LATE], {"top_k": 3}),
        (LATE, {"max_seq_len": 96, "doc_stride": 32, "max_answer_len": 2, "align_to_words": False}),
        (HEIGHT | {"question": "Why?"}, {"handle_impossible_answer": True, "top_k": 2}),
    ],
    ("summarization", T5): [(TOWER, {}), ([TOWER, TOWER[114:]], {"min_length": 5, "max_new_tokens": 12})],
    ("summarization", FLAN_T5): [(TOWER.strip(), {})],  # only version 4 makes a token of a last space
    ("translation_en_to_fr", T5): [("The house is wonderful.", {})],
    ("translation", T5): [(["Good morning.", "Where is the station?"], {"num_beams": 1})],
}


@pytest.fixture(scope="module")
def server():
    with Server(settings={"load_models": "NONE"}) as server:
        yield server


def register(server, folder, pins=False):
    if pins:
        (folder / "requirements.txt").write_text("transformers<5\n")
    return server.http.post("/models", params={"url": str(folder)}, timeout=280)


def rounded(value):
    if isinstance(value, list):
        return list(map(rounded, value))
    return value | {"score": pytest.approx(value["score"], abs=1e-4)} if "score" in value else value


def test_question_answering(server, tmp_path):
    assert register(server, write_model(tmp_path / "squad", model_id=SQUAD)).is_success

    def ask(inputs, **parameters):
        return server.http.post("/predictions/squad", json={"inputs": inputs, "parameters": parameters}).json()

    height, painter = ask([HEIGHT, LATE])
    assert (height["answer"], LATE["context"][painter["start"] : painter["end"]]) == ("324 metres", "Zoë Müller")
    for inputs, cause in (
        ("How tall?", "question and a context"),
        (HEIGHT | {"context": " "}, "inputs.context"),
        (HEIGHT | {"question": "Why? " * 200}, "inputs.question"),
    ):
        assert cause in ask(inputs)["error"]
    assert "doc_stride" in ask(HEIGHT, doc_stride=500)["error"]
    server.http.delete("/models/squad")


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["auto", "disable"])
def test_the_pin_that_the_error_shows_works(server, tmp_path, mode):
    folder = write_model(tmp_path / "wrapper", WRAPPER, model_id=SMOL, rolling_batch=mode)
    assert "with this line: transformers<5" in register(server, folder).text
    assert register(server, folder, pins=True).is_success, server.log
    body = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}
    assert server.http.post("/predictions/wrapper", json=body).text.count(' Paris."') == 1
    server.http.delete("/models/wrapper")


@pytest.mark.thorough
def test_the_dropped_pipelines_answer_as_version_4_does(server, tmp_path):
    assert register(server, write_model(tmp_path / "old", HANDLER), pins=True).is_success, server.log
    for (task, model_id), cases in CASES.items():
        assert register(server, write_model(tmp_path / "new", model_id=model_id, task=task)).is_success
        for inputs, parameters in cases:
            body = {"inputs": inputs, "parameters": parameters, "task": task, "folder": str(model_folder(model_id))}
            old, new = (server.http.post(f"/predictions/{name}", json=body).json() for name in ("old", "new"))
            assert new == rounded(old), (task, parameters)
        server.http.delete("/models/new")
