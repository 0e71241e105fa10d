"""The built-in handler's requests outlive a broken step, a crash and a hang."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import HANDLERS, Server, in_parallel, wait_until, without_signs_of_life, write_model

RAISES, CRASHES, HANGS, LOSES_DEVICE = 101, 102, 103, 104
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "presence_penalty": 0.3, "seed": 5}
LMI = PENALTIES | {"max_new_tokens": 150, "do_sample": True, "details": True, "top_n_tokens": 2, "stop": ["e zz"]}
OPENAI = PENALTIES | {"max_tokens": 150, "ignore_eos": True, "stop": ["e zz"]}
CHAT = OPENAI | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 2}
REQUESTS = [
    *(
        (path, body | {"stream": stream})
        for stream in (False, True)
        for path, body in (
            ("/invocations", {"inputs": "One", "parameters": LMI | {"decoder_input_details": True}}),
            ("/invocations", CHAT),
            ("/v1/completions", OPENAI | {"prompt": "One two three", "logprobs": 1, "echo": True}),
            ("/v1/chat/completions", CHAT),
        )
    ),
    ("/invocations", {"inputs": "One", "parameters": LMI | {"best_of": 3}}),
    ("/v1/completions", OPENAI | {"prompt": ["One", "Two"], "n": 2}),
    ("/generate", {"inputs": "One", "parameters": LMI | {"top_k": 50}}),
    (
        "/generate_stream",
        {"inputs": "One", "parameters": LMI | {"grammar": {"type": "regex", "value": "([a-z]+[0-9]){99}"}}},
    ),
]


def answer(server, path, body):
    """Its bytes, but for what the cache had, and the id and the time, which must each be one value throughout."""
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    varying = r'cmpl-[\w-]+", ?"object": ?"[\w.]+", ?"created": ?\d+'
    assert len(set(re.findall(varying, reply.text))) <= 1
    return re.sub(rf'{varying}|"cached_tokens": ?\d+', "", without_signs_of_life(reply.text))


def answers(server, requests=REQUESTS):
    return in_parallel(lambda request: answer(server, *request), requests)


def answers_despite(server, disturb, requests=REQUESTS):
    steps = server.metric("RollingBatchSize_count")
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(answers, server, requests)
        wait_until(lambda: server.metric("RunningRequests") >= len(requests))
        wait_until(lambda: server.metric("RollingBatchSize_count") > steps + 20)
        resumed = server.metric("ResumedRequests_total")
        disturb()
        results = replies.result()
    assert server.metric("ResumedRequests_total") > resumed
    wait_until(server.is_at_rest)
    return results


def faulty_server(tiny_folder, **settings):
    settings |= {"option.model_id": tiny_folder, "option.hang_timeout": 1.5, "option.threads": 1}
    return Server(HANDLERS / "faulty", settings=settings, env={"STEP_SECONDS": "0.008"})


@pytest.fixture(scope="module")
def server(tiny_folder):
    with faulty_server(tiny_folder) as server:
        server.undisturbed = answers(server)
        yield server


def test_a_killed_worker_changes_no_byte_and_readiness_is_red_meanwhile(server):
    def kill():
        server.workers[0].kill()
        wait_until(lambda: server.http.get("/ping").status_code == 503)
        report = {"status": "Unhealthy", "error": "The worker was ended by signal 9"}
        wait_until(lambda: server.http.get("/ping").json() == {"faulty": report})
        assert server.http.get("/live").status_code == 200

    assert answers_despite(server, kill) == server.undisturbed
    assert server.http.get("/ping").json() == {"faulty": {"status": "Healthy"}}


@pytest.mark.thorough
def test_a_frozen_worker_changes_no_byte(server):
    assert answers_despite(server, lambda: server.workers[0].send_signal(signal.SIGSTOP)) == server.undisturbed
    assert "made no progress for 1.5 s" in server.log


@pytest.mark.parametrize(("token", "cause", "restarts"), [(RAISES, "the step broke", 0), (CRASHES, "status 11", 4)])
def test_a_request_that_breaks_every_step_fails_alone(server, token, cause, restarts):
    def poison():
        reply = server.http.post("/v1/completions", json={"prompt": [token]})
        assert (reply.status_code, cause in reply.text, "each time it ran" in reply.text) == (424, True, True)

    before = [server.metric(name) for name in ("WorkerRestarts_total", "BlamedRequests_total")]
    assert answers_despite(server, poison) == server.undisturbed
    assert server.metric("WorkerRestarts_total") == before[0] + restarts
    assert server.metric("BlamedRequests_total") == before[1] + 1


@pytest.mark.parametrize("token", [HANGS, LOSES_DEVICE], ids=["its step stands still", "its device is lost"])
def test_a_worker_is_replaced_although_its_process_would_run_on(server, token):
    restarts = server.metric("WorkerRestarts_total")
    with server.raw_request("/v1/completions", {"prompt": [token]}):
        wait_until(lambda: server.metric("WorkerRestarts_total") > restarts)
    wait_until(server.is_at_rest)
    assert answers(server, REQUESTS[:1]) == server.undisturbed[:1]


@pytest.mark.thorough
def test_a_second_worker_takes_over(tiny_folder, server, tmp_path):
    def kill_one_for_good():
        (tmp_path / "hold").touch()
        pair.workers[0].kill()

    with faulty_server(tiny_folder, **{"minWorkers": 2, "option.env": f"HOLD_FILE={tmp_path}/hold"}) as pair:
        assert answers_despite(pair, kill_one_for_good) == server.undisturbed
        (group,) = pair.http.get("/models/faulty").json()[0]["models"][0]["workerGroups"]
        assert sorted(worker["status"] for worker in group["workers"]) == ["LOADING", "READY"]
        (tmp_path / "hold").unlink()


def test_formatters_resume_and_one_that_never_returns_fails_alone(tmp_path, tiny_folder):
    code = """
        import itertools, time
        from djl_python.input_parser import input_formatter
        from djl_python.output_formatter import output_formatter
        from djl_python.request_io import TextInput

        @input_formatter
        def read(input_item, **kwargs):
            time.sleep(input_item.get_as_json().get("sleep", 0))
            parameters = {"max_new_tokens": 150, "do_sample": True, "seed": 1, "stream": True}
            return TextInput(input_text=input_item.get_as_json()["q"], parameters=parameters)

        @output_formatter
        def write(request_output):
            time.sleep(0.008)
            numbers = vars(request_output).setdefault("numbers", itertools.count())
            token = request_output.sequences[0].get_next_token()[0]
            return f"{next(numbers)} {token.text.upper()} {token.log_prob}|"
    """
    requests = [("/invocations", {"q": "One"})]
    with Server(write_model(tmp_path, code, model_id=tiny_folder, predict_timeout=2)) as server:
        assert "input_formatter read, output_formatter write" in server.log
        for stuck in in_parallel(server.invoke, [{"q": "One", "sleep": 600}] * 2):
            assert (stuck.status_code, "more than 2 s" in stuck.text) == (424, True)
        undisturbed = answers(server, requests)
        assert "|149 " in undisturbed[0]
        assert answers_despite(server, lambda: server.workers[0].kill(), requests) == undisturbed
