"""A user's handler with a process for each rank, through the server."""

import pytest

from tests.support import Server, in_parallel, is_gone, wait_until, write_model

SUMS_ACROSS_RANKS = """
    import os, time
    import torch, torch.distributed as distributed
    from djl_python import Output

    RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])

    def total(number):
        distributed.all_reduce(value := torch.tensor(number * 10**RANK))
        return int(value)

    def slowly(number):
        for _ in range(30):
            time.sleep(0.01)
            yield str(total(number))

    def handle(inputs):
        if inputs.is_empty():
            return distributed.init_process_group("gloo")
        if (number := inputs.get_as_json()) < 0:
            return Output().add_stream_content(slowly(number))
        return Output().add(str(total(number)))
"""
TELLS_ITS_SIZE = """
    import os, time
    from djl_python import Output

    def handle(inputs):
        if os.environ.get("RANK", "0") != "0":
            {in_other_ranks}
        return Output().add(os.environ.get({variable}, "alone"))
"""
SUMS = "/predictions/sums"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "sums"
    with Server(
        write_model(folder, SUMS_ACROSS_RANKS, keys={"engine": "DeepSpeed"}, tensor_parallel_degree=2)
    ) as server:
        server.sum = lambda number: server.http.post(SUMS, json=number).json()
        yield server


def register(server, folder, in_other_ranks, variable='"WORLD_SIZE"', **options):
    code = TELLS_ITS_SIZE.format(in_other_ranks=in_other_ranks, variable=variable)
    write_model(folder, code, keys={"engine": "MPI"}, tensor_parallel_degree=2, **options)
    return server.http.post("/models", params={"url": str(folder)})


def test_ranks_stay_in_step_when_a_client_leaves(server):
    with server.http.stream("POST", SUMS, json=-1) as reply:
        assert b"-11" in next(reply.iter_raw())
    assert in_parallel(server.sum, range(1, 9)) == [11 * number for number in range(1, 9)]


def test_all_ranks_restart_when_one_is_lost(server):
    (leader,) = server.workers
    leader.children()[0].kill()
    wait_until(lambda: "Rank 1 has failed" in server.log and is_gone(leader))
    wait_until(lambda: server.sum(2) == 22, 120)


@pytest.mark.parametrize(
    ("variable", "options", "size"),
    [
        ('"WORLD_SIZE"', {"pipeline_parallel_degree": 2}, "4"),
        ('"WORLD_SIZE"', {"rank_processes": "false"}, "alone"),
        ('"WORLD_" + "SIZE"', {}, "alone"),
        ('"WORLD_" + "SIZE"', {"rank_processes": "true"}, "2"),
    ],
)
def test_passive_ranks_may_stay_in_their_warm_up(server, tmp_path, variable, options, size):
    assert register(server, tmp_path / "m", "time.sleep(1000)", variable, **options).is_success
    assert server.http.post("/predictions/m", json=0).text == size
    server.http.delete("/models/m")


def test_a_rank_that_fails_to_load_is_named(server, tmp_path):
    reply = register(server, tmp_path / "m", "raise OSError('no shard')", use_passive_workers="false")
    assert (reply.is_success, "Rank 1: " in reply.text, "no shard" in reply.text) == (False, True, True)
