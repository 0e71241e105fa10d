"""`/v1/completions` and `/v1/models`, through OpenAI's own client."""

import statistics

import openai
import pytest

from tests.support import SMOL, sse_events

FRANCE = "The capital of France is"
CAT = 2644


@pytest.fixture(scope="module")
def client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0)


def complete(client, prompt=FRANCE, extra=None, **fields):
    defaults = {"model": SMOL, "max_tokens": 5, "temperature": 0}
    return client.completions.create(prompt=prompt, extra_body=extra, **defaults | fields)


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == (SMOL, SMOL, 8192)
    with pytest.raises(openai.NotFoundError) as caught:
        complete(client, model="other")
    assert caught.value.code == "model_not_found"


def test_a_completion(client):
    reply = complete(client, max_tokens=2)
    assert (reply.id[:5], reply.object, reply.model) == ("cmpl-", "text_completion", SMOL)
    assert reply.choices[0].to_dict() == {"index": 0, "text": " Paris.", "logprobs": None, "finish_reason": "length"}
    assert reply.usage.to_dict() == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


def test_the_defaults_sample_sixteen_tokens(smol):
    first, second = (smol.http.post("/v1/completions", json={"prompt": "A", "ignore_eos": True}).json() for _ in "12")
    assert first["usage"]["completion_tokens"] == 16
    assert first["choices"] != second["choices"]


def test_a_stream_joins_to_the_whole_reply(client):
    fields = {"temperature": 1, "seed": -3, "logprobs": 2, "echo": True, "max_tokens": 8, "extra": {"ignore_eos": True}}
    whole = complete(client, **fields)
    *chunks, last = complete(client, stream=True, stream_options={"include_usage": True}, **fields)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == whole.choices[0].text
    assert [choice.finish_reason for choice in choices] == [None] * 7 + ["length"]
    for name, values in whole.choices[0].logprobs.to_dict().items():
        assert [value for choice in choices for value in getattr(choice.logprobs, name)] == values
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({(chunk.id, chunk.created) for chunk in (*chunks, last)}) == 1


def test_framing_is_ascii_and_ends_once(smol):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "é\u2028\n\ndata: [DONE]", "echo": True, "max_tokens": 2, "min_tokens": 2, "stop": None}
    reply = smol.http.post("/v1/completions", json=body | {"stream": True, "stream_options": options})
    *events, done = sse_events(reply.content.decode("ascii"))
    assert (reply.headers["content-type"], done) == ("text/event-stream", "[DONE]")
    assert events[0]["choices"][0]["text"].startswith(body["prompt"])
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 2]


def test_logprobs_are_raw_and_list_the_chosen_token(client):
    logprobs = complete(client, logit_bias={CAT: 100}, logprobs=2, max_tokens=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == ([" cat", " cat"], [0, 4])
    assert logprobs.token_logprobs[0] < -5
    assert list(logprobs.top_logprobs[0])[::2] == [" Paris", " cat"]
    assert logprobs.top_logprobs[0][" cat"] == logprobs.token_logprobs[0]
    assert list(complete(client, logprobs=0).choices[0].logprobs.top_logprobs[0]) == [" Paris"]


def test_echo_scores_a_prompt_of_ids(client):
    reply = complete(client, [CAT] * 3, echo=True, logprobs=1, max_tokens=0)
    choice = reply.choices[0]
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (" cat" * 3, "length", 0)
    assert [value is None for value in choice.logprobs.token_logprobs] == [True, False, False]


def test_a_stop_string_is_held_back_and_removed(client):
    def run(max_tokens):
        chunks = complete(client, logit_bias={CAT: 100}, stop=" cat cat cat", max_tokens=max_tokens, stream=True)
        return [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks]

    assert run(8) == [("", None), ("", None), ("", "stop")]
    assert run(2) == [("", None), (" cat cat", "length")]


def test_eos_ends_a_reply_unless_ignored(client):
    assert complete(client, logit_bias={2: 100}).choices[0].finish_reason == "stop"
    assert complete(client, logit_bias={2: 100}, extra={"ignore_eos": True}).usage.completion_tokens == 5


def test_several_prompts_and_samples(client):
    fields = {"n": 2, "temperature": 1.5, "seed": 4}
    both = complete(client, [FRANCE, "One"], **fields)
    apart = [choice.text for prompt in (FRANCE, "One") for choice in complete(client, prompt, **fields).choices]
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(apart))
    assert (len(set(apart)), both.usage.prompt_tokens) == (4, 6)


def test_truncation_keeps_the_end(client):
    reply = complete(client, "Ignore this. " * 9 + "\n" + FRANCE, echo=True, extra={"truncate_prompt_tokens": 5})
    assert reply.choices[0].text == complete(client, echo=True).choices[0].text


BAD_FIELDS = [
    {"prompt": ""},
    {"prompt": []},
    {"prompt": None},
    {"prompt": 5},
    {"prompt": ["a", 5]},
    {"prompt": [49152]},
    {"prompt": [-1]},
    {"prompt": ["a"] * 257},
    {"prompt": " cat" * 9000},
    {"prompt": "x" * 3_000_000},
    {"max_tokens": 8192},
    {"max_tokens": 10**30},
    {"max_tokens": 0},
    {"max_tokens": "many"},
    {"min_tokens": 17},
    {"temperature": 2.5},
    {"top_k": 10**30},
    {"logprobs": 60000},
    {"logit_bias": {"49152": 1}},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {"cat": 1}},
    {"logit_bias": {"5": 101}},
    {"stop_token_ids": [-1]},
    {"stop": [1]},
    {"n": 0},
    {"best_of": 129},
    {"suffix": "end"},
    {"model": 5},
    {"stream_options": {"include_usage": True}},
]


def test_bad_input_names_its_field_and_disturbs_nobody(smol, bystander):
    with bystander():
        for fields in BAD_FIELDS:
            reply = smol.http.post("/v1/completions", json={"prompt": FRANCE} | fields)
            (name,), error = fields, reply.json()["error"]
            assert (reply.status_code, error["type"]) == (400, "invalid_request_error"), name
            assert error["param"].startswith(name)
            assert error["message"].startswith(name)
        assert "not valid JSON" in smol.http.post("/v1/completions", content="{").json()["error"]["message"]


def test_an_overflow_gives_both_numbers(client):
    with pytest.raises(openai.BadRequestError, match=r"8190 prompt tokens and 5 new ones .* 8192") as caught:
        complete(client, " cat" * 8190)
    assert caught.value.code == "context_length_exceeded"


def test_best_of_keeps_the_likeliest(client):
    fields = {"temperature": 1.5, "seed": 2, "logprobs": 0}
    ranked = sorted(
        complete(client, n=4, **fields).choices, key=lambda each: -statistics.mean(each.logprobs.token_logprobs)
    )
    best = complete(client, n=2, best_of=4, **fields)
    assert [(each.index, each.text) for each in best.choices] == [(0, ranked[0].text), (1, ranked[1].text)]
    assert best.usage.completion_tokens == 20


def test_the_tokenizers_routes(smol):
    reply = smol.http.post("/tokenize", json={"prompt": " cat cat", "return_token_strs": True}).json()
    assert reply == {"count": 2, "max_model_len": 8192, "tokens": [CAT, CAT], "token_strs": ["Ġcat", "Ġcat"]}
    assert smol.http.post("/detokenize", json={"tokens": [CAT, 2]}).json() == {"prompt": " cat<|im_end|>"}
    assert smol.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert smol.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"

    chat = {"messages": [{"role": "assistant", "content": "One, two,"}], "continue_final_message": True}
    ids = smol.http.post("/tokenize", json=chat).json()["tokens"]
    assert smol.http.post("/detokenize", json={"tokens": ids}).json()["prompt"].endswith("assistant\nOne, two,")
