"""Ranks, a device that runs out of memory, and the sharing out of GPUs, through the server."""

import os

import pytest
import torch

from tests.frontend.batching.test_resume import answers, answers_despite
from tests.support import Server, in_parallel, is_gone, wait_until, write_model

SAMPLED = {"max_tokens": 250, "ignore_eos": True, "top_k": 3}  # few candidates, so no near-tie at the cutoff
STREAMS = [("/v1/completions", SAMPLED | {"prompt": "One", "seed": seed, "stream": True}) for seed in range(2)]
RUNS_OUT_OF_MEMORY = """
    import time
    import torch
    from djl_python.engine.runners.device.rank import Rank

    def compute(self, plan, sound=Rank.compute):
        if 101 in plan.layout.tokens[plan.layout.positions == 0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        time.sleep(0.004)
        return sound(self, plan)

    Rank.compute = compute
"""
NVIDIA_SMI = """#!/bin/sh
for index in $(seq 0 7); do
    case $1 in *memory.used) echo "$index, GPU-$index, ${index}0" ;; *) echo $index ;; esac
done
"""
TELLS_ITS_GPUS = """
    import os, time
    from djl_python import Output

    def handle(inputs):
        time.sleep(0.2)
        return Output().add_as_json([os.environ["CUDA_VISIBLE_DEVICES"], inputs.get_property("device_id")])
"""


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory, tiny_folder):
    folder = write_model(
        tmp_path_factory.mktemp("model"), RUNS_OUT_OF_MEMORY, model_id=tiny_folder, runner="device", threads=1
    )
    with Server(folder) as server:
        server.undisturbed = answers(server, STREAMS)
        yield server


def test_running_out_of_memory_fails_one_request(one_rank):
    def too_large():
        reply = one_rank.http.post("/v1/completions", json={"prompt": [101]})
        assert (reply.status_code, "out of memory" in reply.text) == (424, True)

    assert answers_despite(one_rank, too_large, STREAMS) == one_rank.undisturbed
    assert one_rank.metric("WorkerRestarts_total") == 0


def test_a_grammar_holds_on_a_device(one_rank):
    grammar = {"type": "regex", "value": "[a-z]{3}[0-9]{4}"}
    text = one_rank.http.post("/generate", json={"inputs": "One", "parameters": {"grammar": grammar}}).json()[
        "generated_text"
    ]
    assert (text[:3].isalpha(), text[3:].isdecimal(), len(text)) == (True, True, 7)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_ranks_say_what_one_does_and_outlive_the_loss_of_either(one_rank, tiny_folder, kind):
    settings = {"option.model_id": tiny_folder, f"option.{kind}_parallel_degree": 2, "option.threads": 2}
    with Server(tiny_folder, settings=settings) as server:
        assert "2 ranks on the CPU" in server.log
        (leader,) = server.workers
        (follower,) = leader.children()
        assert answers_despite(server, follower.kill, STREAMS) == one_rank.undisturbed
        wait_until(lambda: "Rank 1 ended with status -9" in server.log and is_gone(leader))
        wait_until(lambda: server.http.get("/ping").is_success and server.workers and server.workers[0].children(), 120)
        (follower,) = server.workers[0].children()
        server.workers[0].kill()
        wait_until(lambda: is_gone(follower))


@pytest.fixture
def five_gpus(tmp_path):
    (program := tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    program.chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1,2,3,5,7"}


def test_spare_gpus_become_replicas(tmp_path, five_gpus):
    def places():
        return {tuple(reply.json()) for reply in in_parallel(server.invoke, [{}] * 4)}

    with Server(write_model(tmp_path / "m", TELLS_ITS_GPUS, tensor_parallel_degree=2), env=five_gpus) as server:
        assert places() == {("1,2", "0"), ("3,5", "0")}
        assert [server.metric(f"GPUMemory_{place}") / 2**20 for place in (0, 4)] == [10, 70]
        server.workers[0].kill()
        wait_until(lambda: server.log.count(" serves m") == 3)
        assert places() == {("1,2", "0"), ("3,5", "0")}
        assert server.http.put("/models/m", params={"min_worker": 2}).is_success
        (group,) = server.http.get("/models/m").json()[0]["models"][0]["workerGroups"]
        assert (group["device"]["deviceType"], group["minWorkers"], len(group["workers"])) == ("gpu", 2, 4)
        assert server.http.put("/models/m", params={"max_worker": 1}).is_success
        assert places() == {("1,2", "0"), ("3,5", "0")}


@pytest.mark.skipif(torch.version.cuda is not None, reason="it needs a build of torch without CUDA")
def test_the_kernels_serve_if_torch_cannot_use_the_gpus(tiny_folder, five_gpus):
    with Server(tiny_folder, settings={"load_on_devices": "0;1"}, env=five_gpus) as server:
        assert "cannot use it, so the CPU serves" in server.log and "Runner: CPU kernels" in server.log


def test_a_request_goes_to_the_worker_that_has_its_prefix(tiny_folder):
    def found(path, body):
        before = server.metric("PrefixCacheHitTokens_total")
        assert server.http.post(path, json=body).is_success
        wait_until(server.is_at_rest)
        return server.metric("PrefixCacheHitTokens_total") > before

    def typed(text):
        return "/v1/completions", {"prompt": text, "max_tokens": 9}

    def raw(text):
        return "/invocations", {"inputs": text, "parameters": {"max_new_tokens": 9}}

    with Server(tiny_folder, settings={"minWorkers": 2}) as server:
        for request in (typed, raw):
            openings = [f"{request.__name__} {number} " * 200 for number in range(6)]
            in_parallel(lambda sent: server.http.post(sent[0], json=sent[1]), map(request, openings))
            assert all(found(*request(opening + "and then")) for opening in openings)
