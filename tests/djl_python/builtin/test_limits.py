"""The built-in handler when slots, KV blocks or the context run out."""

import json

import pytest

from tests.support import GPT2, SMOL, Server, in_parallel, wait_until

ENDLESS = {"inputs": "One", "parameters": {"max_new_tokens": 8000, "ignore_eos_token": True}}
ENDLESS_COMPLETION = {"prompt": "One", "max_tokens": 8000, "ignore_eos": True}
STEP_TOKENS = 8


@pytest.fixture(scope="module")
def one_slot():
    settings = {"option.max_rolling_batch_size": 1, "option.max_rolling_batch_prefill_tokens": STEP_TOKENS}
    with Server(SMOL, settings=settings) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("/invocations", ENDLESS | {"stream": stream}) for stream in (True, False)),
        *(("/v1/completions", ENDLESS_COMPLETION | {"stream": stream}) for stream in (True, False)),
        pytest.param("/invocations", {"inputs": " cat" * 8000}, id="during prefill"),
    ],
)
def test_a_disconnect_frees_the_slot(one_slot, path, body):
    def steps():
        return one_slot.metric("RollingBatchSize_count")

    before = steps()
    with one_slot.raw_request(path, body):
        wait_until(lambda: steps() > before + 2 and one_slot.metric("KVCacheUsage"))
    assert one_slot.invoke({"inputs": "Hi", "parameters": {"max_new_tokens": 1}}).status_code == 200
    assert steps() - before < 8000 / STEP_TOKENS  # the fewest in which the first request could have ended
    assert one_slot.is_at_rest()


def test_a_small_kv_pool_changes_no_answer(smol):
    def run(server, seed):
        body = {"prompt": f"Day {seed}." + " cat" * 16, "max_tokens": 45, "frequency_penalty": 0.5, "logprobs": 0}
        reply = server.http.post("/v1/completions", json=body | {"seed": seed, "ignore_eos": True}).json()
        return reply["choices"], reply["usage"]

    with Server(SMOL, settings={"option.kv_cache_tokens": 256}) as small:
        assert "lowered to the 256 tokens" in small.log
        assert "256 tokens" in small.invoke({"inputs": " cat" * 500}).json()["error"]
        squeezed = in_parallel(lambda seed: run(small, seed), range(8))
        assert small.is_at_rest()
    assert squeezed == in_parallel(lambda seed: run(smol, seed), range(8))


@pytest.mark.parametrize(
    ("runner", "name"),
    [("auto", "CPU kernels"), pytest.param("transformers", "transformers, packed", marks=pytest.mark.thorough)],
)
@pytest.mark.thorough
def test_distilgpt2_up_to_the_end_of_its_context(runner, name):
    with Server(GPT2, settings={"option.runner": runner}) as server:
        assert f"Runner: {name}" in server.log

        def cats(count):
            return server.invoke({"inputs": " cat" * count, "parameters": {"max_new_tokens": 5, "details": True}})

        short, at_limit, full, over = in_parallel(cats, [10, 1023, 1024, 1100])
        assert "has 1024 tokens, which leaves no room" in full.json()["error"]
        assert short.json()["generated_text"] == " cat" * 5
        assert [at_limit.json()["details"][key] for key in ("generated_tokens", "finish_reason")] == [1, "length"]
        assert (over.status_code, "1100" in over.text, "1024" in over.text) == (424, True, True)

        twins = server.http.post(
            "/v1/completions", json={"prompt": "The recipe needs", "n": 2, "temperature": 0}
        ).json()
        assert twins["choices"][0]["text"] == twins["choices"][1]["text"]  # each got a cache of its own

        # These two ids are the bytes of U+2028, at which some clients split lines.
        bias = {"logit_bias": {447: 100, 101: 99}, "frequency_penalty": 2, "max_new_tokens": 40}
        streamed = server.invoke({"inputs": "A", "parameters": bias, "stream": True})
        assert "\u2028" in json.loads(streamed.text.splitlines()[-1])["generated_text"]
