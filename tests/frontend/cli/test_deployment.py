"""`djl-serving`, the container's entry point, listeners, remote models, requirements, `check` and installation."""

import contextlib
import functools
import http.server
import json
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import boto3
import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from moto.server import ThreadedMotoServer

from frontend.http.tls import _self_sign
from tests.support import DJL_SERVING, EXAMPLES, GPT2, HANDLERS, ROLLSERVE, ROOT, SMOL, Server, wait_until, write_model

INSPECTOR = (HANDLERS / "inspector.py").read_text()
ANY_PORT = {"SERVING_INFERENCE_ADDRESS": "http://127.0.0.1:0"}


def djl_serving(*arguments, **environment):
    return Server(*arguments, command=[DJL_SERVING], env=ANY_PORT | environment)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def count_words(server, path="/invocations"):
    return server.http.post(path, content="a b").json()["words"]


def test_a_model_store_and_a_config_file(tmp_path):
    write_model(tmp_path / "store/one", INSPECTOR)
    shutil.make_archive(str(tmp_path / "store/two"), "gztar", EXAMPLES / "plain")
    keys = "request_id_header_key=X-Trace", "bad_request_http_code=422", f"management_address=unix:{tmp_path}/socket"
    (tmp_path / "c.properties").write_bytes("\r\n".join([*keys, "job_queue_size=5 "]).encode("utf-8-sig"))
    environment = {"SERVING_DOWNLOAD_DIR": str(tmp_path / "downloads"), "ALLOW_REQUEST_HANDLER_OVERRIDE": "true"}
    with djl_serving("-f", tmp_path / "c.properties", "-s", tmp_path / "store", **environment) as server:
        assert count_words(server, "/predictions/two") == 2
        reply = server.http.post("/predictions/one", headers={"X-Trace": "t"})
        assert (reply.headers["x-trace"], reply.json()["properties"]["requestId"]) == ("t", "t")
        assert reply.json()["environment"]["OMP_NUM_THREADS"] == os.environ.get("OMP_NUM_THREADS", "1")
        assert server.http.post("/predictions/one", headers={"handler": "other"}).text == "the other function"
        assert (server.invoke({}).status_code, server.http.get("/models").status_code) == (422, 404)
        command = shlex.split(re.search(r"Manage models with: (.*)/models", server.log)[1] + "/models/one")
        assert json.loads(subprocess.check_output(command))[0]["models"][0]["queueSize"] == 5
    assert not list((tmp_path / "downloads").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nonsense"], "--nonsense"),
        (["-f", "missing"], "missing"),
        (["-m", "a=/missing"], "no folder or archive /missing"),
    ],
)
def test_djl_serving_exits_with_1(arguments, cause):
    assert cause in djl_serving(*arguments).failure()


@contextlib.contextmanager
def container(model_dir, **environment):
    """The image's entry point and files, with its two absolute paths moved and its listener kept on loopback."""
    address = f"http://127.0.0.1:{free_port()}"
    environment |= {
        "PATH": f"{Path(DJL_SERVING).parent}:{os.environ['PATH']}",
        "MODEL_SERVER_HOME": str(ROOT / "docker"),
        "SERVING_MODEL_STORE": str(model_dir),
        "SERVING_INFERENCE_ADDRESS": address,
        "SERVING_MANAGEMENT_ADDRESS": address,
    }

    def is_healthy():
        return subprocess.run([ROOT / "docker/healthcheck"], env=os.environ | environment).returncode == 0

    assert not is_healthy()
    with Server(command=[ROOT / "docker/entrypoint", "serve"], env=environment) as server:
        assert is_healthy()
        yield server
        assert server.stop() == 0


def test_the_container_with_a_model_folder(tmp_path):
    with container(shutil.copytree(EXAMPLES / "plain", tmp_path / "model")) as server:
        assert (server.http.get("/ping").json(), count_words(server)) == ({"model": {"status": "Healthy"}}, 2)
    assert subprocess.check_output([ROOT / "docker/entrypoint", "echo", "as", "given"]) == b"as given\n"


def test_the_container_with_nothing_but_variables(tmp_path):
    with container(tmp_path, HF_MODEL_ID=SMOL, OPTION_ROLLING_BATCH="vllm", OPTION_OUTPUT_FORMATTER="sse") as server:
        reply = server.invoke({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 1}})
        assert json.loads(reply.text.removeprefix("data: "))["generated_text"] == " Paris"


@pytest.mark.parametrize("multi_model", ["true", "false"])
def test_management_on_a_listener_that_others_can_reach(tmp_path, multi_model):
    inside, outside = (shutil.copytree(EXAMPLES / "plain", tmp_path / name) for name in ("allowed/a", "elsewhere"))
    (tmp_path / "allowed/link").symlink_to(outside)
    environment = {"SAGEMAKER_BIND_TO_PORT": "0", "SAGEMAKER_MULTI_MODEL": multi_model}
    with djl_serving(SERVING_ALLOWED_MODEL_DIRS=str(tmp_path / "allowed"), **environment) as server:
        urls = inside, outside, tmp_path / "allowed/link", tmp_path / "allowed/../elsewhere", "hf://a/b"
        statuses = [server.http.post("/models", json={"model_name": "m", "url": str(url)}).status_code for url in urls]
        assert statuses == [200 if multi_model == "true" else 403, 403, 403, 403, 403]
        assert server.http.post("/models/m/invoke", content="a").status_code == (200 if multi_model == "true" else 404)


@pytest.mark.parametrize("kind", ["pem", "keystore", "self-signed"])
def test_tls(tmp_path, kind):
    certificate, pem = _self_sign(key := ec.generate_private_key(ec.SECP256R1())), serialization.Encoding.PEM
    (tmp_path / "cert").write_bytes(certificate.public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    encryption = serialization.BestAvailableEncryption(b"word")
    (tmp_path / "store").write_bytes(pkcs12.serialize_key_and_certificates(b"k", key, certificate, None, encryption))
    keys = {
        "pem": {"private_key_file": "key", "certificate_file": "cert"},
        "keystore": {"keystore": "store", "keystore_pass": "word"},
    }
    with Server(
        EXAMPLES / "plain", settings=keys.get(kind, {}) | {"inference_address": "https://127.0.0.1"}, cwd=tmp_path
    ) as server:
        assert (server.url[:6], count_words(server)) == ("https:", 2)
        if kind != "self-signed":
            trusted = ssl.create_default_context(cafile=tmp_path / "cert")
            assert httpx.get(f"https://localhost:{server.port}/ping", verify=trusted).is_success


def test_ping_while_loading_and_after_too_many_errors(tmp_path):
    port, gated = free_port(), "import os, time\nwhile not os.path.exists('gate'): time.sleep(0.01)\n" + INSPECTOR
    keys = {"SERVING_WAIT_MODEL_LOADING": "false", "SERVING_ERROR_RATE_WLM": "1", "SERVING_FAIL_FAST": "true"}
    keys |= {"SERVING_RETRY_THRESHOLD": "1", "SERVING_INFERENCE_ADDRESS": f"http://127.0.0.1:{port}"}
    server = djl_serving("-m", f"m={write_model(tmp_path, gated)}", **keys)

    def ping():
        with contextlib.suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/ping")

    loading = wait_until(ping)
    (tmp_path / "gate").touch()
    with server:
        assert (loading.status_code, loading.json(), ping().status_code) == (503, {"m": {"status": "PENDING"}}, 200)
        for _ in "12":
            server.invoke({}, params={"exit": 1})
        assert server.process.wait(30) == 137
        assert "error_rate_wlm is exceeded" in server.log


@pytest.fixture(scope="module")
def s3():
    mock = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    mock.start()
    endpoint = f"http://127.0.0.1:{mock.get_host_and_port()[1]}"
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="test", aws_secret_access_key="test"
    )
    client.create_bucket(Bucket="models")
    credentials = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    yield client, credentials | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    mock.stop()


def test_model_ids_and_archives_on_s3(tmp_path, s3):
    client, environment = s3
    for key in (
        "weights/config.json",
        "weights/deep/part",
        "weights-old/config.json",
        "hostile/a",
        "hostile/../../escaped",
    ):
        client.put_object(Bucket="models", Key=key, Body=key.encode())
    client.upload_file(shutil.make_archive(str(tmp_path / "m"), "gztar", EXAMPLES / "plain"), "models", "model.tar.gz")
    folder = write_model(tmp_path / "a", INSPECTOR, model_id="s3://models/weights")
    with Server(folder, "s3://models/model.tar.gz", env=environment) as server:
        local = Path(server.http.post("/predictions/a").json()["configuration"]["model_id"])
        assert sorted(path.read_text() for path in local.rglob("*") if path.is_file()) == [
            "weights/config.json",
            "weights/deep/part",
        ]
        assert count_words(server, "/predictions/model") == 2
        for url, cause in (
            ("models/none/", "nothing under"),
            ("no-bucket/x", "NoSuchBucket"),
            ("models/hostile", "outside"),
        ):
            assert cause in server.http.post("/models", params={"url": f"s3://{url}"}).json()["message"]
    assert not local.exists()


def test_entry_points(tmp_path):
    serve_files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=HANDLERS)
    with http.server.HTTPServer(("127.0.0.1", 0), serve_files) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        entry_points = {
            "relative": "code/json.py",
            "absolute": HANDLERS / "inspector.py",
            "dotted": "shop.handlers ",
            "url": f"http://127.0.0.1:{web.server_port}/inspector.py",
        }
        folders = [write_model(tmp_path / name, entryPoint=value) for name, value in entry_points.items()]
        for path in (tmp_path / "relative/code/json.py", tmp_path / "dotted/shop/handlers.py"):
            path.parent.mkdir()
            path.write_text(INSPECTOR)
        with Server(*folders) as server:
            assert [server.http.post(f"/predictions/{name}").status_code for name in entry_points] == [200] * 4
        web.shutdown()
    assert (
        "no module djl_python.other_handler"
        in Server(write_model(tmp_path / "x", entryPoint="djl_python.other_handler")).failure()
    )


def test_requirements_are_installed_for_their_model_alone(tmp_path):
    code = """
        from djl_python import Output

        def handle(inputs):
            try:
                from shop_helper import WORD
            except ImportError:
                WORD = "missing"
            return Output().add(WORD)
    """
    folders = [write_model(tmp_path / name, code) for name in ("with", "failing", "without")]
    (folders[0] / "requirements.txt").write_bytes("# saved on Windows\r\nshop-helper\r\nnumpy\r\n".encode("utf-8-sig"))
    (folders[1] / "requirements.txt").write_text("./no-such-folder")
    (folders[0] / "requirements").mkdir()
    with zipfile.ZipFile(folders[0] / "requirements/shop_helper-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("shop_helper.py", "WORD = 'installed'")
        wheel.writestr("shop_helper-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: shop-helper\nVersion: 1\n")
        wheel.writestr(
            "shop_helper-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("shop_helper-1.dist-info/RECORD", "")
    with Server(*folders, env={"DJL_OFFLINE": "true", "ROLLSERVE_CACHE_DIR": str(tmp_path / "cache")}) as server:
        assert [server.http.post(f"/predictions/{each.name}").text for each in folders] == [
            "installed",
            "missing",
            "missing",
        ]
        assert "pip could not install" in server.log


def check(*arguments, cwd=ROOT, **environment):
    run = subprocess.run(
        [ROLLSERVE, "check", *arguments], capture_output=True, text=True, cwd=cwd, env=os.environ | environment
    )
    return run.returncode, re.sub(" +", " ", run.stdout + run.stderr)


def test_check_shows_sources_handler_and_runner(root_folder):
    status, report = check("--set", "option.threads=1", cwd=root_folder, OPTION_HF_TOKEN="secret", PREDICT_TIMEOUT="9")
    assert (status, "secret" in report) == (0, False)
    assert {
        f" option.model_id={SMOL} {root_folder}/serving.properties",
        " option.threads=1 --set",
        " option.predict_timeout=9 PREDICT_TIMEOUT",
        " minWorkers=1 default",
        "Handler: djl_python.huggingface:handle",
        "Runner: CPU kernels",
    } <= set(report.splitlines())


def test_check_finds_problems_and_runs_no_handler(tmp_path):
    status, report = check(GPT2, "--set", "option.quantize=hqq", "--set", "option.revison=main")
    assert status == 1
    assert all(
        text in report for text in ("error: option.quantize", "did you mean option.revision", "Runner: CPU kernels")
    )
    status, report = check(write_model(tmp_path, "raise SystemExit(3)\ndef handle(inputs): pass", quantize="awq"))
    assert (status, "Handler: model.py:handle" in report) == (0, True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_installed_outside_the_checkout(tmp_path, source):
    """The new environment borrows our dependencies, but not our editable install, which a `.pth` file provides."""
    tree = tmp_path / "tree"
    for name in ("protocol", "frontend", "djl_python", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tree / name)
    run = functools.partial(subprocess.run, check=True, cwd=tree)
    if source == "wheel":
        run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, "."])
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            run(["git", *command.split()])
        package = f"git+file://{tree}"
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"])
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        [tmp_path / "env/bin/python", "-m", "pip", "install", "-q", "--no-deps", "--ignore-installed", package],
        cwd=tmp_path,
    )
    shutil.rmtree(tree)

    code = "from djl_python import Output, huggingface\nhandle = lambda _: Output().add(huggingface.__file__)"
    model = write_model(tmp_path / "model", code)
    for command in (["rollserve", "serve", model], ["djl-serving", "-m", model]):
        with Server(*command[1:], command=[tmp_path / "env/bin" / command[0]], env=ANY_PORT, cwd=tmp_path) as server:
            assert server.invoke({}).text.startswith(str(tmp_path / "env"))
