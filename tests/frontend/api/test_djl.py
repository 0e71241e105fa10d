"""DJL's inference, management and metrics routes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import EXAMPLES, HANDLERS, Server, in_parallel, wait_until, write_model

INSPECTOR = (HANDLERS / "inspector.py").read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("store") / "first", INSPECTOR, env="COLOUR=red, B=2")
    with Server(folder, settings={"cors_allowed_origin": "https://example.com"}) as server:
        yield server


@pytest.fixture
def register(server, tmp_path):
    def register(code=INSPECTOR, keys=None, options=None, **fields):
        folder = write_model(tmp_path / fields.get("model_version", "only"), code, keys=keys or {}, **options or {})
        return server.http.post("/models", json={"url": str(folder), "model_name": "m"} | fields)

    yield register
    server.http.delete("/models/m")


def ask(server, **params):
    return server.http.post("/predictions/m", content="body", params=params)


def workers_of(server):
    return server.http.get("/models/m").json()[0]["models"][0]["workerGroups"][0]["workers"]


@pytest.mark.parametrize("path", ["/invocations", "/predictions/first", "/models/first/invoke", "/v1/chat/completions"])
def test_every_inference_route_passes_query_and_body(server, path):
    reply = server.http.post(path, content=b"\xffraw", params={"a": "é"})
    assert reply.json()["content"] == [["a", "é".encode().decode("latin-1")], ["data", "\xffraw"]]
    assert reply.headers["access-control-allow-origin"] == "https://example.com"


def test_forms(server):
    def content(**options):
        return server.http.post("/invocations", **options).json()["content"]

    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert content(content="a=1&data=%FF+x", headers=form) == [["a", "1"], ["data", "\xff x"]]
    assert content(content='{"a": "b=c"}', headers=form) == [["data", '{"a": "b=c"}']]
    big = b"\0\xff" * 2**20
    assert content(data={"model_name": "first"}, files={"image": big}) == [
        ["model_name", "first"],
        ["image", big.decode("latin-1")],
    ]
    for options in (
        {
            "content": '--b\r\nContent-Disposition: form-data; name="a"\r\n\r\ncut sh',
            "headers": {"Content-Type": "multipart/form-data; boundary=b"},
        },
        {"content": "a=1&" * 1001, "headers": form},
    ):
        reply = server.http.post("/invocations", **options)
        assert (reply.status_code, "form cannot be read" in reply.text) == (400, True)


def test_headers_become_properties(server):
    reply = server.invoke({}, headers={"X-Amzn-SageMaker-Custom-Attributes": "a=1; b=x=y;batch_size=9"}).json()
    assert (reply["properties"]["a"], reply["properties"]["b"], reply["is_batch"]) == ("1", "x=y", False)
    assert reply["environment"]["COLOUR"] == "red"
    for headers in ({"handler": "other"}, {"X-Amzn-SageMaker-Custom-Attributes": "handler=other"}):
        assert server.invoke({}, headers=headers).json()["type"] == "BadRequestException"
    assert server.http.options("/invocations").json() == {}
    assert server.http.patch("/models").json()["type"] == "MethodNotAllowedException"


def test_a_handlers_prints_logs_and_metrics_reach_the_server(server):
    server.invoke({}, params={"log": '[METRICS]Cache-Size.Count:3.5|#Shard:a"b\\'})
    wait_until(lambda: "INFO [METRICS]Cache-Size" in server.log and "finalised" in server.log)
    assert "the inspector is warm" in server.log
    assert server.metrics()["Cache_Size", 'a"b\\'] == 3.5
    filtered = server.http.get("/server/metrics", params={"name[]": "Response_2XX"}).text
    assert [line.split("{")[0] for line in filtered.splitlines() if line[0] != "#"] == ["Response_2XX_total"]


def test_register_describe_and_unregister(server, register, tmp_path):
    assert register(job_queue_size=3, batch_size=2).json() == {"status": 'Model "m" registered.'}
    assert register().status_code == 409
    first_page = server.http.get("/models", params={"limit": 1}).json()
    (listed,) = server.http.get("/models", params={"next_page_token": first_page["nextPageToken"]}).json()["models"]
    assert (listed["modelName"], listed["status"], "version" in listed) == ("m", "READY", False)
    (described,) = server.http.get("/models/m").json()[0]["models"]
    assert [described[key] for key in ("queueSize", "batchSize", "status", "loadedAtStartup")] == [
        3,
        2,
        "Healthy",
        False,
    ]
    assert "content" in server.invoke({}).json()  # the start-up model is still the default

    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, server, until=tmp_path / "gate")
        wait_until(lambda: server.metrics()["RunningRequests", "m"])
        removal = pool.submit(server.http.delete, "/models/m")
        wait_until(lambda: server.http.get("/models/m").status_code == 404)
        (tmp_path / "gate").touch()
        assert removal.result().json() == {"status": 'Model or workflow "m" unregistered'}
        assert running.result().status_code == 200
    assert (ask(server).json()["type"], len(server.workers)) == ("ModelNotFoundException", 1)
    assert not [key for key in server.metrics() if "m" in key[1:]]


def test_failed_registrations(server, register):
    for url in ("/no/such/folder", "file://[", "file:%00", "~no-such-user/x", "/" + "a" * 3000, "ftp://", "http://["):
        assert server.http.post("/models", params={"url": url}).json()["type"] == "ModelNotFoundException"
    assert "url: is required" in server.http.post("/models").json()["message"]
    assert "model_name" in register(model_name="a/b").json()["message"]
    assert register(keys={"required_memory_mb": 10**9}).status_code == 507
    assert register("raise MemoryError").status_code == 507
    assert "ZeroDivisionError" in register("1 / 0").json()["message"]
    assert server.http.get("/models/m").status_code == 404


def test_registration_in_the_background(server, register, tmp_path):
    gated = f"import os, time\nwhile not os.path.exists('{tmp_path}/gate'): time.sleep(0.01)\n1 / 0"
    assert register(gated, synchronous=False).status_code == 202
    assert (ask(server).status_code, ask(server).json()["message"]) == (503, "Model is not ready: m")
    assert server.http.put("/models/m", params={"min_worker": 2}).status_code == 503
    (tmp_path / "gate").touch()
    wait_until(lambda: server.http.get("/ping").json()["m"]["status"] == "FAILED")
    assert server.http.get("/ping").status_code == 200  # only start-up models count
    assert server.metrics()["ModelLoadingError_total", "m"] >= 1


def test_versions_take_turns_unless_one_is_named(server, register):
    for version in "ab":
        assert register(model_version=version, options={"which": version}).is_success

    def which(path, **params):
        return server.http.post(path, params=params).json()["configuration"]["which"]

    assert sorted(which("/predictions/m") for _ in range(4)) == list("aabb")
    assert [which("/predictions/m/b"), which("/invocations", model_name="m", model_version="a")] == ["b", "a"]
    server.http.delete("/models/m/a")
    assert [each["version"] for each in server.http.get("/models/m").json()] == ["b"]


def test_scaling_by_request(server, register, tmp_path):
    register()
    assert server.http.put("/models/m", params={"min_worker": 2, "max_worker": 1}).status_code == 400
    assert server.http.put("/models/m", params={"min_worker": 2}).is_success
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(ask, server, until=tmp_path / "gate") for _ in range(2)]
        wait_until(lambda: server.metrics()["RunningRequests", "m"] == 2)
        server.http.put("/models/m", params={"max_worker": 1})
        statuses = sorted(worker["status"] for worker in workers_of(server))
        (tmp_path / "gate").touch()
    assert (statuses, len({reply.result().json()["pid"] for reply in running})) == (["READY", "UNLOADING"], 2)
    wait_until(lambda: len(workers_of(server)) == 1)


def test_workers_come_with_load_and_go_when_idle(server, register):
    register(max_worker=2, max_idle_time=1)
    assert len(workers_of(server)) == 1
    replies = in_parallel(lambda _: ask(server, sleep=0.5).json(), range(8))
    assert len({reply["pid"] for reply in replies}) == 2
    assert replies[0]["environment"]["OMP_NUM_THREADS"]
    wait_until(lambda: len(workers_of(server)) == 1)


def test_rolling_requests_go_to_the_least_loaded_worker(server, register, tmp_path):
    code = """
        import os, time
        from djl_python import Output

        def handle(inputs):
            time.sleep(0.01)
            output = Output()
            for _ in range(0 if inputs.is_empty() else inputs.get_batch_size()):
                output.add(Output.binary_encode({"data": f"{os.getpid()}\\n", "last": os.path.exists("end")}))
            return output
    """
    register(code, options={"rolling_batch": "auto"}, min_worker=2)
    streams = [server.http.send(server.http.build_request("POST", "/predictions/m"), stream=True) for _ in range(6)]
    pids = [next(stream.iter_lines()) for stream in streams]
    assert sorted(map(pids.count, set(pids))) == [3, 3]
    (tmp_path / "only/end").touch()


def test_dynamic_batches(server, register):
    register(batch_size=3, max_batch_delay=400)

    def together(*queries):
        return in_parallel(lambda query: ask(server, **query), queries)

    replies = [reply.json() for reply in together({"n": "0"}, {"n": "1"}, {"n": "2"})]
    assert [(reply["content"][0][1], reply["is_batch"]) for reply in replies] == [(n, True) for n in "012"]
    assert server.metrics()["DynamicBatchSize", "m"] == 3
    assert ask(server).json()["is_batch"] is False
    assert [reply.status_code for reply in together({}, {"skip": 1}, {})] == [400] * 3
    assert [(reply.status_code, reply.json()["error"]) for reply in together({}, {"fail": 1}, {})] == [
        (422, "all of them")
    ] * 3


def test_retry_threshold(server, register):
    register(keys={"retry_threshold": 1})
    assert ask(server, exit=1).json()["type"] == "WlmException"
    assert ask(server).status_code == 200
    assert ask(server, exit=1).status_code == 503
    wait_until(lambda: server.http.get("/ping").json()["m"]["status"] == "FAILED")
    assert ask(server).json()["message"] == "Model is not ready: m"
    assert "retry_threshold=1" in server.http.get("/models/m").json()[0]["models"][0]["error"]


def test_an_async_worker_that_dies_or_is_left_by_its_client(server, register):
    code = """
        import asyncio, os

        async def handle(inputs):
            if inputs.contains_key("exit"):
                os._exit(9)
            try:
                print("began", inputs.get_property("request_tracking_id"))
                await asyncio.sleep(0 if inputs.is_empty() else 600)
            except asyncio.CancelledError:
                print("cancelled", inputs.get_property("request_tracking_id"))
                raise
    """
    register(code)
    with server.raw_request("/predictions/m", {}):
        wait_until(lambda: "began 2" in server.log)
    wait_until(lambda: "cancelled 2" in server.log and server.metrics()["RunningRequests", "m"] == 0)
    reply = ask(server, exit=1)
    assert (reply.status_code, reply.json()["message"]) == (500, "Inference Engine Failure")


def test_percentiles_in_gauges_and_log_lines(server, register):
    keys = {"log_request_metric": "true", "metrics_aggregation": 10, "metric_dimension": "shop"}
    register((EXAMPLES / "rolling/model.py").read_text(), keys, {"rolling_batch": "auto"})
    for count in range(1, 11):
        server.http.post("/predictions/m", json={"inputs": "a " * count})
    metrics = server.metrics()
    assert [metrics[name, "shop"] for name in ("OutputTokens_p50", "OutputTokens_p90", "RollingBatchSize_p50")] == [
        5,
        9,
        1,
    ]
    assert metrics["TokenLatency_p50", "shop"] > 0 < metrics["TokenThroughput_p90", "shop"]
    assert "OutputTokens_p90.Count/Item:9|#Model:shop" in server.log


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.com"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "example.com"}],
    ids=json.dumps,
)
def test_management_refuses_requests_from_web_pages(server, headers):
    assert server.http.delete("/models/first", headers=headers).status_code == 403
    assert server.invoke({}, headers=headers).status_code == 200


def test_modules_named_like_our_packages(server, register, tmp_path):
    (tmp_path / "only/djl_python").mkdir(parents=True)
    for name in ("protocol.py", "frontend.py", "djl_python/__init__.py"):
        (tmp_path / "only" / name).write_text(f"NAME = '{name}'")
    code = """
        import frontend, protocol
        from protocol import NAME
        from djl_python import Output, huggingface

        def handle(inputs):
            return Output().add(f"{frontend.NAME} {protocol.NAME} {NAME}")
    """
    assert register(code).is_success
    assert ask(server).text == "frontend.py protocol.py protocol.py"
