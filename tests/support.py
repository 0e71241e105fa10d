"""What many tests need: real servers, real and tiny models."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from djl_python.serving.hub import locate_model
from protocol.config.settings import Options
from protocol.errors import LoadError
from tests.substitute_model import extract_language_model

ROOT = Path(__file__).parent.parent
HANDLERS = ROOT / "tests" / "handlers"
EXAMPLES = ROOT / "examples"
DJL_SERVING = str(Path(sys.executable).with_name("djl-serving"))
ROLLSERVE = str(Path(sys.executable).with_name("rollserve"))

# Every model that the tests download. They chat with SMOL, below.
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # only its tokenizer
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "distilbert/distilgpt2"
# These five only under `thorough`.
T5 = "google-t5/t5-small"
BART = "facebook/bart-large-cnn"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOL_3B = "HuggingFaceTB/SmolLM3-3B"
FLAN_T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def model_folder(model_id, with_weights=True):
    return locate_model(ROOT, Options(model_id=model_id), with_weights)


def first_available(*model_ids):
    for model_id in model_ids:
        try:
            if any(model_folder(model_id).glob("*.safetensors")):  # a cache may hold part of a download
                return model_id
            print(f"The Hub did not supply the weights of {model_id}", file=sys.stderr)
        except LoadError as error:
            print(error, file=sys.stderr)
    return None


def substitute_chat_model():
    folder = Path.home() / ".cache" / "rollserve-tests" / "SmolVLM_256M_language_model"
    if not folder.exists():
        extract_language_model(model_folder(SMOL_VLM), model_folder(SMOL_1_7B, with_weights=False), folder)
    return str(folder)


# A Hub id or a folder. It goes into the environment, so that all processes of a run make the same choice.
SMOL = os.environ.get("TEST_CHAT_MODEL") or first_available(SMOL_135M, SMOL_360M) or substitute_chat_model()
os.environ["TEST_CHAT_MODEL"] = SMOL


def copy_with_chat_model(folder, target):
    """The files of one of our folders, with the chat model of this run where they name the 135M."""
    target.mkdir(exist_ok=True)
    for file in (*folder.glob("*.py"), folder / "serving.properties"):
        (target / file.name).write_text(file.read_text().replace(SMOL_135M, SMOL))
    return target


def write_model(folder, code="", **properties):
    """A model folder. Keyword arguments are options; keys with no prefix go in `keys`."""
    keys = properties.pop("keys", {}) | {f"option.{key}": value for key, value in properties.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "serving.properties").write_text("".join(f"{key}={value}\n" for key, value in keys.items()))
    if code:
        (folder / "model.py").write_text(textwrap.dedent(code))
    return folder


def json_lines(reply):
    return [json.loads(line) for line in reply.text.splitlines()]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def in_parallel(function, arguments):
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def without_signs_of_life(text):
    """A stream gets them if its worker takes long to come back."""
    return re.sub(r"(?m)^:.*\n\n", "", text)


def sse_events(text):
    """The data of each event, with its framing checked."""
    *events, rest = without_signs_of_life(text).split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") and "\n" not in event for event in events)
    return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]


SAMPLE_SUFFIXES = {"counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}


class Server:
    """`rollserve serve` in a process of its own, on a free port."""

    def __init__(self, *arguments, settings=None, env=None, cwd=ROOT, command=(ROLLSERVE, "serve", "--port", "0")):
        assignments = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={value}")]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.environment = os.environ | (env or {})
        self.process = subprocess.Popen(
            [*command, *map(str, arguments), *assignments],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=self.environment,
            start_new_session=True,
        )

    def __enter__(self):
        try:
            wait_until(lambda: re.search(r"Ready\..*\n", self.log) or self.process.poll() is not None, 240)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.stop()
            raise
        self.url, port = re.search(r"Ready\..*?(https?://127\.0\.0\.1:(\d+))", self.log).groups()
        self.port = int(port)
        self.http = httpx.Client(
            base_url=self.url, timeout=120, verify=False, limits=httpx.Limits(max_connections=None)
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    def worker_of(self, name):
        return psutil.Process(int(re.findall(rf"Worker (\d+) serves {name}\b", self.log)[-1]))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def metrics(self):
        """Each sample's value, by its name and then its label values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    def metric(self, name):
        """The sum of the samples of this name. A metric that is declared and has none yet gives 0."""
        for family in text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text):
            if name in (family.name + suffix for suffix in SAMPLE_SUFFIXES.get(family.type, [""])):
                return sum(sample.value for sample in family.samples if sample.name == name)
        raise KeyError(f"/metrics declares nothing that has samples named {name}")

    def is_at_rest(self):
        return not any(map(self.metric, ("QueueDepth", "RunningRequests", "PausedRequests", "KVCacheUsage")))

    def failure(self):
        """Wait for a start that must fail, and return its output."""
        try:
            assert self.process.wait(120) == 1, self.log
        finally:
            self.process.kill()
        return self.log

    def invoke(self, body, **options):
        return self.http.post("/invocations", json=body, **options)

    def open_stream(self, path, body):
        """A response that is not yet read, on a connection that buffers little."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        connection.sock.settimeout(120)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json", "Connection": "close"})
        return connection.getresponse()

    @contextlib.contextmanager
    def raw_request(self, path, body):
        """Send a request and read nothing. Leaving the block disconnects."""
        payload = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(payload)}"
        with socket.create_connection(("127.0.0.1", self.port), timeout=60) as connection:
            connection.sendall(head.encode() + b"\r\n\r\n" + payload)
            yield connection
