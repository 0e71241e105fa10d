"""Workers and tokenizers on a real Ray cluster of two nodes."""

import contextlib
import json
import shutil
import subprocess
import sys

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from protocol.wire import messages
from tests.frontend.batching.test_resume import REQUESTS, answers, answers_despite
from tests.ray_cluster import RAY_ENVIRONMENT, RayCluster
from tests.support import HANDLERS, Server, in_parallel, is_gone, wait_until, write_model

TELLS_WHERE_IT_IS = """
    import os, time
    from djl_python import Output

    def handle(inputs):
        time.sleep(0 if inputs.is_empty() else inputs.get_as_json().get("sleep", 0))
        return Output().add_as_json({"pid": os.getpid(), "folder": os.getcwd(), "environment": dict(os.environ)})
"""


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(RayCluster(2)) as cluster:
        yield cluster


def on_ray(cluster, *arguments, settings=None, env=None):
    return Server(*arguments, "--ray", cluster.address, settings=settings, env=RAY_ENVIRONMENT | (env or {}))


@pytest.fixture(scope="module")
def plain(cluster, tmp_path_factory):
    """Its reservations are small, so that they leave room for the other server."""
    keys = {"maxWorkers": 2, "max_idle_time": 1}
    folder = tmp_path_factory.mktemp("models") / "plain"
    write_model(folder, TELLS_WHERE_IT_IS, keys=keys, ray_resources='{"CPU": 0, "node0": 0.5}', env="COLOUR=red")
    with on_ray(cluster, folder, env={"MY_SECRET": "1", "HF_TOKEN": "2", "TRANSFORMERS_VERBOSITY": "error"}) as server:
        server.folder = folder
        yield server


def test_a_worker_gets_the_variables_that_it_needs_and_no_secret(plain):
    environment = plain.invoke({}).json()["environment"]
    assert (environment["COLOUR"], environment["TRANSFORMERS_VERBOSITY"]) == ("red", "error")
    assert not {"MY_SECRET", "HF_TOKEN", messages.CURVE_VARIABLE} & environment.keys()
    assert not plain.workers


def test_a_peer_without_the_key_gets_nothing(plain):
    worker = psutil.Process(plain.invoke({}).json()["pid"])
    frontend_key = worker.environ()[messages.CURVE_VARIABLE].split()[0].encode()  # which is no secret
    for knows_whom_to_call in (False, True):
        # A context for each, since a monitor's address is freed late, and the next peer's may be the same.
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer, peer.get_monitor_socket() as monitor:
            peer.linger, monitor.rcvtimeo = 0, 10_000
            if knows_whom_to_call:
                peer.curve_serverkey = frontend_key
                peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
            peer.connect(worker.cmdline()[-1])
            peer.send(b"no message at all")  # from the worker, this would end the link
            events = []
            while zmq.EVENT_DISCONNECTED not in events:
                events.append(recv_monitor_message(monitor)["event"])
            assert zmq.EVENT_HANDSHAKE_SUCCEEDED not in events
            assert (zmq.EVENT_HANDSHAKE_FAILED_AUTH in events) == knows_whom_to_call
            assert {plain.invoke({}).json()["pid"] for _ in range(4)} == {worker.pid}
            assert not peer.poll(0)


def test_workers_come_and_go_with_the_load(plain):
    pids = set()
    wait_until(
        lambda: (
            pids.update(each.json()["pid"] for each in in_parallel(plain.invoke, [{"sleep": 0.2}] * 4))
            or len(pids) == 2
        ),
        60,
    )
    processes = list(map(psutil.Process, pids))
    wait_until(lambda: sum(map(is_gone, processes)) == 1)


def test_a_node_without_the_folder_gets_a_copy(plain):
    first = plain.invoke({}).json()
    shutil.rmtree(plain.folder)
    psutil.Process(first["pid"]).kill()
    wait_until(lambda: plain.metric("WorkerRestarts_total"))
    assert first["folder"] == str(plain.folder) != plain.invoke({}).json()["folder"]


def test_what_no_node_has_is_named(plain, tmp_path):
    folder = write_model(tmp_path / "m", TELLS_WHERE_IT_IS, ray_resources='{"unicorn": 1}', model_loading_timeout=0.5)
    reply = plain.http.post("/models", params={"url": str(folder)})
    assert "No node had {'CPU': 1.0, 'unicorn': 1.0} free within 0.5 s" in reply.text


@pytest.fixture(scope="module")
def pair(cluster, tiny_folder):
    settings = {"option.model_id": tiny_folder, "minWorkers": 2, "option.env": "STEP_SECONDS=0.01"}
    extra = json.dumps({"runtime_env": {"env_vars": {"LANG": "C"}}})
    settings |= {
        "option.tokenizer_pool_type": "ray",
        "option.tokenizer_pool_size": 1,
        "option.tokenizer_pool_extra_config": extra,
    }
    env = {"LANG": "C.UTF-8", "TRANSFORMERS_VERBOSITY": "error", "MY_SECRET": "1"}
    with on_ray(cluster, HANDLERS / "faulty", settings=settings, env=env) as server:
        yield server


def test_a_tokenizer_is_an_actor_nearby_and_is_replaced(pair, cluster):
    def tokenize():
        return pair.http.post("/tokenize", json={"inputs": "One two"}).json()

    tokens = tokenize()
    (actor,) = cluster.processes_on(0, "ray::TokenizerActor")
    environment = actor.environ()
    assert (environment["LANG"], environment["TRANSFORMERS_VERBOSITY"], "MY_SECRET" in environment) == (
        "C",
        "error",
        False,
    )
    actor.kill()
    assert tokenize() == tokens and len(tokens) == 2
    assert "A tokenizer is replaced" in pair.log
    assert "has 9001 tokens" in pair.http.post("/generate", json={"inputs": "a " * 9000}).text


def test_streams_outlive_their_node(pair, cluster):
    undisturbed = answers(pair, streams := REQUESTS[4:8])
    (doomed,) = cluster.processes_on(1, "djl_python.worker")
    assert answers_despite(pair, lambda: cluster.kill_node(1), streams) == undisturbed
    assert is_gone(doomed)
    assert pair.http.get("/ping").status_code == 200


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001"])
def test_a_bad_address_is_named(address):
    assert "must be auto, or HOST:PORT" in Server("--ray", address, env=RAY_ENVIRONMENT).failure()


def test_nothing_else_imports_ray():
    code = "import sys, frontend.cli.commands, frontend.cli.server, frontend.api.app; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
