"""Flan-T5 through the server, on the rolling batch and as a pipeline."""

import openai
import pytest
import torch
import transformers

from tests.support import BART, FLAN_T5, Server, in_parallel, json_lines, model_folder, sse_events, write_model

PROMPTS = [
    "Translate to German: The house is wonderful.",
    "Write a story about a cat.",
    "What is the capital of Spain?",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("t5")
    rolling = write_model(root / "rolling", model_id=model_folder(FLAN_T5), rolling_batch="scheduler")
    with Server(rolling, write_model(root / "unset", model_id=model_folder(FLAN_T5))) as server:
        yield server


@torch.inference_mode()
def transformers_answers(model_id, prompts, **settings):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_folder(model_id))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(model_id))
    outputs = (
        model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=30, **settings) for each in prompts
    )
    return [tokenizer.decode(each[0], skip_special_tokens=True) for each in outputs]


@pytest.fixture(scope="module")
def expected():
    return transformers_answers(FLAN_T5, PROMPTS)


def test_djls_rolling_reply(server, expected):
    replies = in_parallel(lambda prompt: server.http.post("/predictions/rolling", json={"inputs": prompt}), PROMPTS)
    assert [reply.json() for reply in replies] == [{"generated_text": text} for text in expected]
    lines = json_lines(server.http.post("/predictions/rolling", json={"inputs": PROMPTS[0], "stream": True}))
    assert len(lines) > 3
    assert "".join(line["token"]["text"] for line in lines) == lines[-1]["generated_text"] == expected[0]


def test_generation_routes_need_no_setting(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.completions.create(model="unset", prompt=PROMPTS, max_tokens=30, temperature=0)
    assert [choice.text for choice in reply.choices] == expected
    body = {"inputs": PROMPTS[0], "parameters": {"do_sample": False}}
    events = sse_events(server.http.post("/generate_stream?model_name=unset", json=body).text)
    assert events[-1]["generated_text"] == expected[0]
    # The prompt takes nothing of the answer's room.
    assert client.completions.create(model="unset", prompt=PROMPTS[2], max_tokens=4095, temperature=0).choices[0].text
    with pytest.raises(openai.BadRequestError, match="gives no logprobs"):
        client.completions.create(model="unset", prompt="a", echo=True, logprobs=1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        client.completions.create(model="unset", prompt="a b " * 4096)


def test_without_rolling_batch_djls_routes_keep_the_pipelines_reply(server, expected):
    body = {"inputs": PROMPTS[::2], "parameters": {"max_new_tokens": 30}}
    assert server.http.post("/predictions/unset", json=body).json() == [
        {"generated_text": text} for text in expected[::2]
    ]
    reply = server.http.post("/predictions/unset", json={"inputs": "a", "parameters": {"num_beams": 10**6}})
    assert (reply.status_code, "option.max_n" in reply.json()["error"]) == (424, True)


def test_a_stream_outlives_its_worker(server):
    body = {"inputs": PROMPTS[1], "stream": True}
    body["parameters"] = {"max_new_tokens": 150, "ignore_eos_token": True, "temperature": 0.9, "seed": 3}
    whole = server.http.post("/predictions/rolling", json=body).content
    stream = server.open_stream("/predictions/rolling", body)
    first = stream.readline()
    server.worker_of("rolling").kill()
    assert first + stream.read() == whole
    assert server.metric("WorkerRestarts_total") == 1


@pytest.mark.thorough
def test_bart():
    article = "The harbour wakes long before the town does. By four in the morning the first boats are moving. " * 3
    (text,) = transformers_answers(
        BART, [article], num_beams=1, no_repeat_ngram_size=0, min_length=0, forced_eos_token_id=None
    )
    with Server(BART, settings={"option.rolling_batch": "auto"}) as server:
        reply = server.invoke({"inputs": article, "parameters": {"max_new_tokens": 29}})  # transformers counts the BOS
    assert reply.json() == {"generated_text": text}
