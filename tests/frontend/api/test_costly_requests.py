"""Requests that multiply their work are refused by a named limit, or served in parts."""

import json
import select

import pytest

from tests.support import Server, in_parallel, wait_until, write_model

HI = [{"role": "user", "content": "Hi"}]
MANY = {"do_sample": True, "best_of": 128, "max_new_tokens": 1}
LISTED = "option.max_listed_tokens"


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder) as server:
        yield server


def earlier_calls(calls, values):
    call = {"type": "function", "function": {"name": "f", "arguments": json.dumps([0] * values)}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * calls}]}


def completion(**fields):
    return "/v1/completions", {"prompt": "Hi"} | fields


def with_parameters(inputs, **parameters):
    return [(path, {"inputs": inputs, "parameters": MANY | parameters}) for path in ("/generate", "/invocations")]


def chats(**fields):
    return [(path, {"messages": HI} | fields) for path in ("/v1/chat/completions", "/invocations")]


def test_each_multiplier_is_counted(server):
    refused = [
        ([completion(prompt=" cat" * 1000, echo=True, logprobs=20, n=128)], "echo", LISTED),
        ([completion(prompt=[" cat" * 100] * 64, echo=True, n=128)], "echo", LISTED),
        ([completion(logprobs=20, n=128, max_tokens=8000)], "max_tokens", LISTED),
        (chats(logprobs=True, top_logprobs=20, n=128, max_tokens=8000), "max_tokens", LISTED),
        (with_parameters("Hi", details=True, top_n_tokens=20, max_new_tokens=900), "max_new_tokens", LISTED),
        (with_parameters(" cat" * 60_000, details=True, return_full_text=True, truncate=9), "return_full_text", LISTED),
        (with_parameters(" cat" * 8000, decoder_input_details=True)[:1], "decoder_input_details", LISTED),
        ([completion(prompt=["Hi"] * 11, stop_token_ids=list(range(49_000)), n=128)], "stop_token_ids", "524288"),
        ([completion(prompt=["Hi"] * 11, logit_bias=dict.fromkeys(range(49_000), 1))], "logit_bias", "524288"),
        ([completion(prompt=["Hi"] * 256, guided_regex="a" * 20_000)], "guided_regex", "256 answers"),
        ([completion(guided_json={"enum": [0] * 300_000})], "guided_json", "262144"),
        ([completion(logit_bias={f"key{at}": 1 for at in range(300_000)})], "keys", "262144"),
        ([completion(logit_bias={f"key{at}": 1 for at in range(30_000)})], "logit_bias", "each key must be an integer"),
        (chats(**earlier_calls(10, 30_000)), "messages", "262144 values"),
        (chats(chat_template_kwargs={"documents": [0] * 300_000}), "messages", "262144 characters"),
    ]
    for requests, field, limit in refused:
        for path, body in requests:
            reply = server.http.post(path, json=body)
            assert (reply.status_code in (400, 422, 424), field in reply.text, limit in reply.text) == (True,) * 3, (
                reply.text[:300]
            )
    assert server.metric("WorkerRestarts_total") == 0


def test_answers_with_no_length_of_their_own_end_at_the_limit_of_listed_tokens(tiny_folder):
    with Server(tiny_folder, settings={"option.max_listed_tokens": 60}) as small:
        for path, body in chats(logprobs=True, top_logprobs=2, n=4, ignore_eos=True):
            choices = small.http.post(path, json=body).json()["choices"]
            assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [
                (5, "length")
            ] * 4
        assert small.http.post(path, json=body | {"n": 1, "max_tokens": 30}).json()["usage"]["completion_tokens"] == 30


def test_a_reply_of_megabytes_is_whole_and_equals_its_stream(server):
    path, body = completion(prompt=[" cat" * 300, " dog" * 200], echo=True, logprobs=20, n=12, max_tokens=3, seed=1)
    reply = server.http.post(path, json=body)
    whole = reply.json()["choices"]
    assert (len(reply.content) > 2**21, reply.headers["transfer-encoding"]) == (True, "chunked")
    streamed = [{"text": "", "logprobs": {}} for _ in whole]
    for line in server.http.post(path, json=body | {"stream": True}).text.split("\n\n")[:-2]:
        (piece,) = json.loads(line.removeprefix("data: "))["choices"]
        streamed[piece["index"]]["text"] += piece["text"]
        for key, entries in piece["logprobs"].items():
            streamed[piece["index"]]["logprobs"].setdefault(key, []).extend(entries)
    assert streamed == [{"text": each["text"], "logprobs": each["logprobs"]} for each in whole]
    assert [len(each["logprobs"]["tokens"]) for each in whole] == [303] * 12 + [203] * 12
    assert whole[13]["logprobs"]["text_offset"][:201] == list(range(0, 801, 4))


def test_a_long_reply_on_djls_route_equals_openais(server):
    requests = chats(logprobs=True, top_logprobs=20, n=32, max_tokens=20, ignore_eos=True, seed=3)
    ours, djls = (
        [[entry["logprob"] for entry in each["logprobs"]["content"]] for each in reply.json()["choices"]]
        for reply in (server.http.post(path, json=body) for path, body in requests)
    )
    assert (ours == djls, len(djls), len(djls[0])) == (True, 32, 20)


@pytest.mark.parametrize(
    "fields",
    [{"prompt": " owl" * 8000}, {"n": 128, "max_tokens": 8000, "ignore_eos": True}],
    ids=["a long prompt", "many long answers"],
)
def test_a_newcomer_is_answered_while_another_request_has_no_end_in_sight(smol, fields):
    admitted = smol.metric("PrefixCacheQueriedTokens_total")
    with smol.raw_request(*completion(**{"max_tokens": 1} | fields)) as other:
        wait_until(lambda: smol.metric("PrefixCacheQueriedTokens_total") > admitted)
        assert smol.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 2}).status_code == 200
        assert select.select([other], [], [], 0)[0] == []
    wait_until(smol.is_at_rest)


FORMATTER = """
    import threading
    from djl_python.input_parser import input_formatter
    from djl_python.request_io import TextInput

    @input_formatter
    def read(input_item, **kwargs):
        how = input_item.get_as_json()["how"]
        while how == "loops":
            pass
        if how == "blocks":
            threading.Event().wait()
        return TextInput(input_text=f"{threading.active_count()}", parameters={"max_new_tokens": 1, "details": True})
"""


@pytest.mark.thorough
def test_formatters_that_never_return_fail_alone_and_never_leave_the_server_dead(tmp_path, tiny_folder):
    def timed_out(hows):
        replies = in_parallel(server.invoke, [{"how": how} for how in hows])
        assert {reply.status_code for reply in replies} <= {200, 424}
        return ["more than 0.5 s (option.predict_timeout)" in reply.text for reply in replies]

    def threads():
        return int(server.invoke({"how": "returns"}).json()["details"]["inputs"])

    with Server(write_model(tmp_path, FORMATTER, model_id=tiny_folder, predict_timeout=0.5, hang_timeout=60)) as server:
        at_first = threads()
        assert timed_out(["loops"] * 6 + ["returns"]) == [True] * 6 + [False]
        wait_until(lambda: threads() <= at_first + 2)
        assert timed_out(["blocks"] * 8 + ["returns"]) == [True] * 8 + [False]
        assert server.metric("WorkerRestarts_total") == 0
        assert timed_out(["blocks"] * 24) == [True] * 24
        with server.raw_request("/invocations", {"how": "returns"}):
            wait_until(lambda: server.metric("WorkerRestarts_total") == 1)
        wait_until(lambda: server.http.get("/ping").status_code == 200, 120)
        assert threads() <= at_first + 2
