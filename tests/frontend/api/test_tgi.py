"""TGI's routes, on the wire and through Hugging Face's client."""

import math
import time

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError, ValidationError

from tests.support import SMOL, Server, sse_events, wait_until

FRANCE = "The capital of France is"
CAT, EOS = 2644, 2


@pytest.fixture(scope="module")
def client(smol):
    return InferenceClient(smol.url, provider="hf-inference", token="unused")


def post(server, path="/generate", inputs=FRANCE, **parameters):
    return server.http.post(path, json={"inputs": inputs, "parameters": {"max_new_tokens": 4} | parameters})


def details(server, **parameters):
    return post(server, details=True, **parameters).json()["details"]


def test_the_client_whole_and_streamed(client):
    assert client.text_generation(FRANCE, max_new_tokens=2) == FRANCE + " Paris."
    asked = {
        "max_new_tokens": 5,
        "details": True,
        "return_full_text": False,
        "seed": 1,
        "temperature": 0.9,
        "top_n_tokens": 2,
    }
    whole, events = client.text_generation(FRANCE, **asked), list(client.text_generation(FRANCE, stream=True, **asked))
    assert [event.index for event in events] == [1, 2, 3, 4, 5]
    assert [dict(event.token) for event in events] == list(map(dict, whole.details.tokens))
    assert [event.generated_text for event in events] == [None] * 4 + [whole.generated_text]
    assert dict(events[-1].details) == {"finish_reason": "length", "generated_tokens": 5, "seed": 1, "input_length": 5}
    assert client.chat_completion([{"role": "user", "content": "Hi"}], max_tokens=2).usage.completion_tokens == 2
    for stream in (False, True):
        with pytest.raises(ValidationError, match=r"Input validation error: parameters\.temperature"):
            client.text_generation(FRANCE, temperature=0.0, stream=stream)


def test_each_routes_shape_and_headers(smol):
    reply = smol.http.post("/generate", json={"inputs": FRANCE, "parameters": {"max_new_tokens": 2}, "stream": True})
    assert reply.json() == {"generated_text": " Paris."}
    counts = [reply.headers[f"x-{name}"] for name in ("prompt-tokens", "generated-tokens", "compute-characters")]
    assert counts == ["5", "2", "24"]
    total, *parts = (int(reply.headers[f"x-{name}-time"]) for name in ("total", "validation", "queue", "inference"))
    assert abs(total - sum(parts)) <= 2
    assert abs(total - 1000 * float(reply.headers["x-compute-time"])) <= 1
    assert post(smol, "/", max_new_tokens=2).json() == [{"generated_text": FRANCE + " Paris."}]

    streamed = post(smol, "/generate_stream", "é", logit_bias=None, return_full_text=True)
    *_, last = sse_events(streamed.content.decode("ascii"))
    assert (last["generated_text"][0], last["details"], streamed.headers["x-accel-buffering"]) == ("é", None, "no")


def test_what_turns_sampling_on(smol):
    for parameters in ({}, {"seed": 1}, {"repetition_penalty": 2}, {"temperature": 1, "top_p": 1, "typical_p": 1.0}):
        assert details(smol, max_new_tokens=1, **parameters)["seed"] is None
    for parameters in ({"do_sample": True}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}, {"typical_p": 0.5}):
        assert details(smol, max_new_tokens=1, seed=7, **parameters)["seed"] == 7


def test_logprobs_are_taken_after_the_filters(smol):
    (raw,) = details(smol, max_new_tokens=1, top_n_tokens=3)["top_tokens"]
    (kept,) = details(smol, max_new_tokens=1, top_n_tokens=3, top_k=2, temperature=2)["top_tokens"]
    weights = [math.exp(token["logprob"] / 2) for token in raw[:2]]
    assert [token["logprob"] for token in kept] == pytest.approx(
        [math.log(each / sum(weights)) for each in weights], abs=1e-4
    )
    assert {token["logprob"] for token in details(smol, top_k=1)["tokens"]} == {0}


def test_the_frequency_penalty_goes_by_share_of_the_whole_sequence(smol):
    def cats_lead(**parameters):
        first, second = details(smol, inputs="A" + " cat" * 9, max_new_tokens=1, top_n_tokens=2, **parameters)[
            "top_tokens"
        ][0]
        assert first["id"] == CAT
        return first["logprob"] - second["logprob"]

    assert cats_lead(frequency_penalty=-1) - cats_lead() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({"stop": ["is."]}, " Paris.", "stop_sequence"),
        ({"stop": ["Par"], "max_new_tokens": 2}, " Paris.", "length"),
        ({"stop": ["."], "max_new_tokens": 2}, " Paris.", "length"),
        ({"grammar": {"type": "regex", "value": " cat"}}, " cat", "eos_token"),
        ({"grammar": {"type": "regex", "value": " cat"}, "max_new_tokens": 2}, " cat", "length"),
    ],
)
def test_endings(smol, parameters, text, reason):
    reply = post(smol, details=True, **parameters).json()
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)
    if "grammar" in parameters:
        assert reply["details"]["tokens"][-1] == {"id": EOS, "text": "<|im_end|>", "logprob": 0, "special": True}


def test_prefill_and_truncate(smol):
    prefill = post(smol, inputs="Skip.\n" + FRANCE, truncate=5, decoder_input_details=True).json()["details"]["prefill"]
    assert "".join(token["text"] for token in prefill) == FRANCE
    assert [token["logprob"] is None for token in prefill] == [True, False, False, False, False]
    assert details(smol)["prefill"] == []


def test_best_of_ranks_by_mean_logprob_and_each_seed_gives_its_answer_again(smol):
    winner = details(smol, best_of=3, temperature=1.5)
    ranked = [winner, *winner["best_of_sequences"]]
    means = [sum(token["logprob"] for token in each["tokens"]) / len(each["tokens"]) for each in ranked]
    assert (len(means), means) == (3, sorted(means, reverse=True))
    for each in ranked:
        assert details(smol, temperature=1.5, seed=each["seed"])["tokens"] == each["tokens"]


@pytest.mark.parametrize(
    ("path", "parameters", "field"),
    [
        ("/generate", {"inputs": ""}, "inputs"),
        ("/generate", {"inputs": " cat" * 8192}, "inputs"),
        ("/generate", {"inputs": " cat" * 8190}, "max_new_tokens"),
        ("/generate", {"watermark": True}, "watermark"),
        ("/generate", {"adapter_id": "red"}, "adapter_id"),
        ("/generate", {"top_k": 0}, "top_k"),
        ("/generate", {"seed": -1}, "seed"),
        ("/generate", {"truncate": 8192}, "truncate"),
        ("/generate", {"top_n_tokens": 21}, "top_n_tokens"),
        ("/generate", {"best_of": 2}, "best_of"),
        ("/generate", {"best_of": 2, "do_sample": True, "seed": 1}, "seed"),
        ("/generate_stream", {"best_of": 2, "do_sample": True}, "best_of"),
        ("/generate_stream", {"decoder_input_details": True}, "decoder_input_details"),
    ],
)
def test_a_broken_rule_is_422_and_names_its_field(smol, path, parameters, field):
    reply = post(smol, path, **parameters)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert reply.json()["error"].startswith(
        (f"Input validation error: {field}:", f"Input validation error: parameters.{field}:")
    )


def test_tokenize_info_health_and_metrics(smol, client):
    spans = smol.http.post("/tokenize", json={"inputs": "é cat"}).json()
    assert spans[-1] == {"id": CAT, "text": " cat", "start": 2, "stop": 6}
    info = client.get_endpoint_info()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (SMOL, 8191, 8192)
    assert (len(info["model_sha"]), info["max_concurrent_requests"]) == (40, 1032)
    assert client.health_check()
    assert (smol.http.get("/").status_code, smol.http.get("/").content) == (200, b"Ollama is running")

    names = "tgi_request_count", "tgi_request_success", "tgi_request_failure", "tgi_request_generated_tokens_sum"
    before = list(map(smol.metric, names))
    assert [post(smol).status_code, smol.http.post("/generate", content="{").status_code] == [200, 400]
    assert [smol.metric(name) - old for name, old in zip(names, before, strict=True)] == [2, 1, 1, 4]


def test_the_bodies_of_the_usual_benchmark_script(smol):
    greedy = {"max_new_tokens": 1024, "do_sample": False, "seed": 42}
    filters = {"temperature": 0.7, "top_k": 10, "top_p": 0.95, "typical_p": 0.95, "repetition_penalty": 1.03}
    question = "<|im_start|>user\nWhat is the capital of France? é<|im_end|>\n<|im_start|>assistant\n"
    for path, parameters in (("/generate", greedy), ("/generate", greedy | filters), ("/", greedy)):
        reply = smol.http.post(path, json={"inputs": question, "parameters": parameters})
        assert (reply.status_code, reply.content.isascii(), "Paris" in reply.text) == (200, True, True)
    assert InferenceClient(smol.url).text_generation("![](data:image/png;base64,iVBORw0KGgo=) What?", max_new_tokens=3)


def test_defaults_the_end_of_the_context_and_overload(tiny_folder):
    settings = {
        "option.max_rolling_batch_size": 1,
        "job_queue_size": 1,
        "option.predict_timeout": 0.3,
        "option.hang_timeout": 60,
    }
    with Server(tiny_folder, settings=settings | {"option.max_model_len": 1100}) as server:
        first, second = (server.http.post("/generate", json={"inputs": " cat" * 1090}).json() for _ in "12")
        assert first != second  # with no parameters at all, it samples
        assert details(server, inputs=" cat" * 70, max_new_tokens=5000)["generated_tokens"] == 1030

        server.workers[0].suspend()
        with server.raw_request("/generate", {"inputs": "a"}), server.raw_request("/generate", {"inputs": "b"}):
            wait_until(lambda: server.metric("tgi_queue_size") == server.metric("tgi_batch_current_size") == 1)
            time.sleep(0.7)  # a TGI request waits past option.predict_timeout
            with pytest.raises(OverloadedError, match="Model is overloaded"):
                InferenceClient(server.url).text_generation("c", temperature=0.0)
            assert post(server).status_code == 429
