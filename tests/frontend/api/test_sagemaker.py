"""SageMaker's contract for multi-model containers, and an S3 that refuses or breaks."""

import json
import re
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from protocol.system.resources import free_memory
from tests.support import DJL_SERVING, EXAMPLES, HANDLERS, ROOT, Server, wait_until, write_model

INSPECTOR = (HANDLERS / "inspector.py").read_text()
TIB = 2**40


class Bucket(BaseHTTPRequestHandler):
    """S3 as a role sees it that has GetObject and not ListBucket. An object's name chooses its fault."""

    def do_GET(self):
        path, archive = self.path.partition("?")[0], self.server.archive
        if path == "/garbled":
            self.answer(200, b"<ListBucketResult><Contents><Size>large</Size></Contents></ListBucketResult>")
        elif not path.endswith(".tar.gz") or "absent" in path:
            self.answer(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")
        elif "cut" in path:
            self.answer(200, archive[:9], len(archive))
        else:
            self.answer(200, archive, 2**60 if "huge" in path else None)

    do_HEAD = do_GET

    def answer(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as s3:
        archive = shutil.make_archive(str(tmp_path_factory.mktemp("s3") / "m"), "gztar", EXAMPLES / "plain")
        s3.archive = Path(archive).read_bytes()
        threading.Thread(target=s3.serve_forever, args=[0.01], daemon=True).start()
        environment = {
            "SAGEMAKER_MULTI_MODEL": "true",
            "SERVING_INFERENCE_ADDRESS": "http://127.0.0.1:0",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with Server(command=[DJL_SERVING], env=environment) as server:
            yield server
        s3.shutdown()


@pytest.fixture
def load(server):
    yield lambda url, name="m": server.http.post("/models", json={"model_name": name, "url": str(url)})
    for model in server.http.get("/models").json()["models"]:
        server.http.delete(f"/models/{model['modelName']}")
    assert "Traceback" not in server.log


def with_files(folder, sizes):
    """The files are sparse, so they take no room."""
    for name, size in sizes.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("wb") as file:
            file.truncate(size)
    return folder


def test_the_image_runs_as_root_and_declares_what_it_can_do():
    instructions = re.sub(r"(?m)^#.*", "", (ROOT / "Dockerfile").read_text())
    assert not re.search(r"(?m)^USER ", instructions)
    assert re.search(r'(?m)^ENTRYPOINT \["', instructions)  # a shell would keep SIGTERM to itself
    assert re.findall(r"sagemaker\.capabilities\.(\S+)=true", instructions) == ["accept-bind-to-port", "multi-models"]


def test_load_list_invoke_and_unload(server, load):
    name, url = "5f4dcc3b5aa765d61d8327deb882cf99", str(EXAMPLES / "plain")

    def statuses():
        headers = {"X-Amzn-SageMaker-Target-Model": "shop/plain.tar.gz"}
        calls = ("POST", f"/models/{name}/invoke"), ("GET", f"/models/{name}"), ("DELETE", f"/models/{name}")
        return [server.http.request(*call, headers=headers, content="{}").status_code for call in calls]

    assert [server.http.get(path).status_code for path in ("/ping", "/execution-parameters")] == [200, 404]
    assert [load(url, name).status_code for _ in range(2)] == [200, 409]
    (listed,) = server.http.get("/models").json()["models"]
    assert (listed["modelName"], listed["modelUrl"]) == (name, url)
    assert (statuses(), server.workers, statuses()) == ([200] * 3, [], [404] * 3)


GENERATOR = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "torch_dtype": "float16"}
SHARDS = {"model-1.safetensors": TIB // 2, "model-2.safetensors": TIB // 2}
COPIES = dict.fromkeys(("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx"), TIB)


@pytest.mark.parametrize(
    ("config", "files", "properties", "tebibytes"),
    [
        (GENERATOR, SHARDS | COPIES, {}, 1),
        (GENERATOR, SHARDS, {"keys": {"minWorkers": 3}}, 1),
        (GENERATOR, SHARDS, {"quantize": "int8"}, 0.5),
        (GENERATOR, SHARDS, {"rolling_batch": "disable"}, 2),
        (CLASSIFIER, {"pytorch_model.bin": TIB}, {"keys": {"minWorkers": 2}}, 4),
        ([1], {"weights/net.pt": TIB}, {"code": INSPECTOR}, 1),
        ({}, {"a/model.onnx": 1, "b/net.pt": TIB}, {"code": INSPECTOR, "model_id": "b"}, 1),
    ],
)
def test_a_model_that_cannot_fit_gets_507_before_a_worker_starts(
    server, load, tmp_path, config, files, properties, tebibytes
):
    (with_files(write_model(tmp_path, **properties), files) / "config.json").write_text(json.dumps(config))
    reply = load(tmp_path)
    assert (reply.status_code, server.http.get("/models").json()) == (507, {"models": []})
    assert int(re.search(r"the (\d+) MB", reply.text)[1]) / 2**20 == pytest.approx(tebibytes, abs=0.001)


def test_a_model_may_state_its_need_and_other_files_do_not_count(load, tmp_path):
    stated = write_model(tmp_path / "stated", INSPECTOR, keys={"required_memory_mb": 1})
    assert load(with_files(stated, {"net.pt": TIB}), "stated").status_code == 200
    assert load(with_files(write_model(tmp_path / "data", INSPECTOR), {"index.db": TIB}), "data").status_code == 200


def test_loads_that_overlap_do_not_count_on_the_same_memory(load, tmp_path):
    gated = "import os, time\nopen('begun', 'w')\nwhile not os.path.exists('gate'): time.sleep(0.01)\n" + INSPECTOR
    most = {"net.pt": int(0.6 * free_memory())}
    first = with_files(write_model(tmp_path / "first", gated), most)
    second = with_files(write_model(tmp_path / "second", INSPECTOR), most)
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, first, "first")
        wait_until(lambda: (first / "begun").exists() or loading.done())
        refused = load(second)
        (first / "gate").touch()
    assert (loading.result().status_code, refused.status_code) == (200, 507)
    assert load(second).status_code == 200  # the first has taken none of what it claimed


def test_what_does_not_fit_the_disk_gets_507(load, tmp_path):
    with tarfile.open(tmp_path / "m.tar", "w", format=tarfile.PAX_FORMAT) as tar:
        member = tarfile.TarInfo("net.pt")
        member.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2**60)}
        tar.addfile(member)
    for url in (tmp_path / "m.tar", "s3://models/huge.tar.gz"):
        reply = load(url)
        assert (reply.status_code, "do not fit on the disk" in reply.text) == (507, True), reply.text


def test_one_object_loads_without_the_right_to_list(server, load):
    assert load("s3://models/model.tar.gz").status_code == 200
    assert server.http.post("/models/m/invoke", content="a b").json()["words"] == 2


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://models/weights/", "s3:ListBucket"),
        ("s3://models/absent.tar.gz", "s3:GetObject"),
        ("s3://models/cut.tar.gz", "Max Retries Exceeded: "),
        ("s3://garbled/model", "large"),
        ("s3:///model", "bucket name"),
    ],
)
def test_every_failure_of_s3_names_the_url_and_the_cause(load, url, cause):
    message = load(url).json()["message"]
    assert message.startswith(f"Cannot download {url}: ")
    assert cause in message
