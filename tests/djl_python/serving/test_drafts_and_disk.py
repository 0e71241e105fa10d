"""A draft model and the prefix cache on disk, through the real server."""

import shutil

import pytest

from djl_python.serving.loading import load_generator
from protocol.config.settings import DeviceOptions, Options
from protocol.errors import LoadError
from tests.frontend.batching.test_resume import REQUESTS, answers, answers_despite
from tests.support import Server, wait_until, write_model

ALWAYS_GUESSES = """
    from djl_python.engine.drafting.payoff import Costs

    Costs.is_worth_a_pass = Costs.is_worth_a_row = lambda *_: True
"""


def test_drafted_answers_are_the_plain_ones_under_a_grammar_and_across_a_crash(tmp_path, tiny_folder):
    requests, options = [REQUESTS[7], REQUESTS[-1]], {"model_id": tiny_folder, "quantize": "int8", "threads": 1}
    with Server(write_model(tmp_path / "plain", **options)) as server:
        plain = answers(server, requests)
    with Server(
        write_model(tmp_path / "drafts", ALWAYS_GUESSES, speculative_draft_model=tiny_folder, **options)
    ) as server:
        assert answers_despite(server, server.workers[0].kill, requests) == plain
        assert server.metric("AcceptedSpeculatedTokens_total") > 100


def test_a_draft_with_another_vocabulary_or_none_at_all_is_refused_by_name(tmp_path, tiny_folder, gpt2_folder):
    for draft, cause in ((gpt2_folder, "has another vocabulary"), (tmp_path / "gone", "there is no folder")):
        with pytest.raises(LoadError, match=rf"option\.speculative_draft_model: .*{cause}") as raised:
            load_generator(tiny_folder, Options(speculative_draft_model=str(draft)), DeviceOptions())
        assert str(draft) in str(raised.value)


def test_a_prompt_outlives_a_worker_and_the_server_for_its_own_key_alone(tmp_path, tiny_folder):
    body = {"prompt": list(range(100, 1100)), "max_tokens": 5, "seed": 1, "logprobs": 1}
    settings = {"option.prefix_cache_dir": tmp_path}

    def ask(server, key):
        server.http.headers["x-api-key"] = key
        before, reply = server.metric("PrefixCacheHitTokens_total"), server.http.post("/v1/completions", json=body)
        return reply.json()["choices"], server.metric("PrefixCacheHitTokens_total") - before

    with Server(tiny_folder, settings=settings, env={"ROLLSERVE_API_KEY": "red,blue"}) as server:
        choices, cached = ask(server, "red")
        wait_until(lambda: len(list(tmp_path.glob("*/" + "?" * 64))) == 31)
        server.workers[0].kill()
        assert (cached, ask(server, "red")) == (0, (choices, 992))
    with Server(tiny_folder, settings=settings, env={"ROLLSERVE_API_KEY": "blue,red"}) as server:
        assert [ask(server, "blue"), ask(server, "red")] == [(choices, 0), (choices, 992)]
        shutil.rmtree(tmp_path)
        assert ask(server, "blue")[0] == choices
        wait_until(lambda: list(tmp_path.glob("*/" + "?" * 64)))
