"""`/invocations` with LMI's schema, on SmolLM2."""

import json

import pytest

from tests.support import in_parallel, sse_events

FRANCE = "The capital of France is"
CAT, EOS = 2644, 2


def ask(server, stream=False, inputs=FRANCE, **parameters):
    return server.invoke({"inputs": inputs, "parameters": {"max_new_tokens": 6} | parameters, "stream": stream})


def text_of(server, **parameters):
    return ask(server, **parameters).json()["generated_text"]


def test_the_default_reply(smol):
    reply = ask(smol, max_new_tokens=2)
    assert (reply.text, reply.headers["content-type"]) == ('{"generated_text": " Paris."}', "application/json")
    details = smol.invoke({"inputs": FRANCE, "parameters": {"details": True}}).json()["details"]
    assert (details["generated_tokens"], details["finish_reason"], details["inputs"]) == (30, "length", FRANCE)


def test_streams_join_to_the_whole_reply(smol):
    whole = ask(smol, details=True).json()
    as_lines, as_events = ask(smol, True, details=True), ask(smol, details=True, output_formatter="sse")
    assert as_lines.headers["content-type"] == "application/jsonlines"
    assert as_events.headers["content-type"] == "text/event-stream"
    lines = [json.loads(line) for line in as_lines.iter_lines()]
    assert lines == sse_events(as_events.text)
    assert [line.pop("token") for line in lines] == whole["details"].pop("tokens")
    assert lines == [{}] * 5 + [whole]


def test_details(smol):
    reply = ask(smol, details=True, decoder_input_details=True, top_n_tokens=2, return_full_text=True).json()
    details = reply["details"]
    assert reply["generated_text"] == FRANCE + "".join(token["text"] for token in details["tokens"])
    assert "".join(token["text"] for token in details["prefill"]) == FRANCE
    assert [token["log_prob"] is None for token in details["prefill"]] == [True] + [False] * 4
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert {len(top) for top in details["top_tokens"]} == {2}


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({"stop_sequences": ["at cat c"], "logit_bias": {CAT: 100}}, " c", "stop_sequence"),
        ({"stop": ".", "include_stop_str_in_output": True}, " Paris.", "stop_sequence"),
        ({"stop_token_ids": [CAT], "logit_bias": {CAT: 100}}, "", "stop_sequence"),
        ({"logit_bias": {EOS: 100}}, "", "eos_token"),
        ({"logit_bias": {EOS: 100}, "min_new_tokens": 2}, " Paris.", "eos_token"),
        (
            {"logit_bias": {EOS: 100}, "ignore_eos_token": True, "skip_special_tokens": False},
            "<|im_end|>" * 6,
            "length",
        ),
    ],
)
def test_endings(smol, parameters, text, reason):
    reply = ask(smol, details=True, **parameters).json()
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)


def test_sampling_is_off_unless_asked_for_and_follows_the_seed(smol):
    greedy, hot = text_of(smol), {"temperature": 2.0}
    assert text_of(smol, do_sample=False, **hot) == text_of(smol, top_k=5, seed=3, unknown=None) == greedy
    assert text_of(smol, seed=0, **hot) == text_of(smol, seed=0, **hot) != text_of(smol, seed=1, **hot) != greedy
    assert text_of(smol, **hot) != text_of(smol, **hot)
    assert text_of(smol, do_sample=True, seed=5) == text_of(smol, temperature=1, seed=5)


def test_best_of_returns_the_likeliest_first(smol):
    details = ask(smol, best_of=3, temperature=1.5, seed=1).json()["details"]
    totals = [sum(token["log_prob"] for token in each["tokens"]) for each in (details, *details["best_of_sequences"])]
    assert len(set(totals)) == 3
    assert totals == sorted(totals, reverse=True)


def test_32_streams_at_once_each_get_what_they_get_alone(smol):
    def stream(index):
        sampling = {"temperature": 1.0, "seed": index} if index % 2 else {}
        return ask(smol, True, f"Chapter {index}. " * (1 + index % 5), max_new_tokens=6, **sampling).text

    assert in_parallel(stream, range(32)) == list(map(stream, range(32)))


def body(inputs=FRANCE, **parameters):
    return json.dumps({"inputs": inputs, "parameters": parameters})


BAD_BODIES = [
    ('{"inputs": ', "not valid JSON"),
    ("", "not valid JSON"),
    (b'{"inputs": "\xff"}', "not valid JSON"),
    ("[" * 100_000, "not valid JSON"),
    (body(temperature=float("nan")), "not valid JSON"),
    ("[]", "JSON object"),
    ("{}", "inputs: is required"),
    (body(["a", "b"]), "inputs: must be a string"),
    (body(""), "inputs: must not be empty"),
    (body(" cat" * 8192), "8192 tokens"),
    (body("x" * 3_000_000), "3000000 characters"),
    ('{"inputs": "a", "parameters": 3}', "parameters:"),
    (body(max_new_tokens="many"), "max_new_tokens:"),
    (body(max_new_tokens=0), "max_new_tokens:"),
    (body(temperature=-1), "temperature:"),
    (body(top_p=-0.1), "top_p:"),
    (body(seed=2**70), "seed:"),
    (body(stop_sequences=[1]), "stop_sequences.0:"),
    (body(stop_token_ids=[49152]), "stop_token_ids: token id 49152"),
    (body(top_n_tokens=60000), "top_n_tokens:"),
    (body(num_beams=2), "num_beams:"),
    (body(output_formatter=["json"]), "output_formatter:"),
    (body(n=2, output_formatter="sse"), "n: must be 1"),
]


def test_bad_input_names_its_cause_and_disturbs_nobody(smol, bystander):
    with bystander():
        for content, cause in BAD_BODIES:
            reply = smol.http.post("/invocations", content=content, headers={"content-type": "application/json"})
            assert (reply.status_code, reply.json()["code"]) == (424, 424), cause
            assert reply.json()["error"].startswith("Input Parsing failed. ")
            assert cause in reply.json()["error"]


def test_a_body_saved_with_a_bom(smol):
    assert smol.http.post("/invocations", content=body(max_new_tokens=1).encode("utf-8-sig")).json() == {
        "generated_text": " Paris"
    }
