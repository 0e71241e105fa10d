"""Starting and stopping `rollserve serve`."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from frontend.cli.commands import app
from tests.support import HANDLERS, ROLLSERVE, Server, is_gone, wait_until


def only_error(server):
    """The one line that explains a failed start."""
    log = server.failure()
    assert "Traceback" not in log
    assert log.count("error: ") == 1
    assert log.splitlines()[-1].startswith("error: ")
    return log.splitlines()[-1]


def test_the_ready_line_holds_a_command_that_works(smol):
    command = shlex.split(re.search(r"Ready\. Try: (.*)", smol.log)[1])
    assert json.loads(subprocess.check_output(command))["generated_text"].startswith(" Paris.")
    assert "Warming up" in smol.log


def test_the_kernel_path_never_loads_torch(smol):
    mapped = [region.path for worker in smol.workers for region in worker.memory_maps()]
    assert any("llvmlite" in path for path in mapped)
    assert not any("libtorch" in path for path in mapped)


def test_ctrl_c_stops_everything_quietly():
    with Server(HANDLERS / "plain") as server:
        (worker,) = server.workers
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert server.process.wait(30) == 0
        assert is_gone(worker)
        assert "Traceback" not in server.log


def test_ctrl_c_during_the_load(tmp_path):
    (tmp_path / "model.py").write_text("import time\nprint('loading')\ntime.sleep(600)")
    server = Server(tmp_path)
    wait_until(lambda: "loading" in server.log)
    (worker,) = server.workers
    assert server.stop(signal.SIGINT) == 0
    assert is_gone(worker)
    assert "Traceback" not in server.log


def test_a_busy_port(smol):
    line = only_error(Server(command=(ROLLSERVE, "serve", "--port", str(smol.port))))
    assert f":{smol.port}: Address already in use" in line


@pytest.mark.parametrize("model", ["nobody/no-such-model", "not a valid id", "./no-such-folder"])
def test_a_wrong_model(model):
    assert model in only_error(Server(model, env={"HF_HUB_OFFLINE": "1"}))


def test_a_folder_with_no_model(tmp_path):
    assert "no config.json" in only_error(Server(tmp_path))


def test_a_batch_too_large_for_three_digit_keys():
    line = only_error(Server(settings={"option.max_rolling_batch_size": 1000}))
    assert all(part in line for part in ("option.max_rolling_batch_size", "999", "'1000'", "--set"))


def test_a_handler_that_fails_to_load_shows_its_own_traceback(tmp_path):
    (tmp_path / "model.py").write_text("def handle(inputs):\n    return 1 / 0\n")
    log = Server(tmp_path).failure()
    assert re.search(r'Traceback.*\n  File ".*model.py", line 2, in handle\n.*ZeroDivisionError', log, re.DOTALL)


def test_two_models():
    with Server(HANDLERS / "plain", HANDLERS / "rolling") as server:
        assert server.invoke({"script": ["hi"]}, params={"model_name": "rolling"}).text == "hi"
        assert server.invoke({}, headers={"model_name": "plain"}).status_code == 201
        assert server.invoke({}).status_code == 400


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "bench"),
        (["serve", "--help"], 0, "--api-key"),
        (["check", "--help"], 0, "--set"),
        (["bench", "--help"], 0, "--concurrency"),
        (["serve", "--port", "http"], 2, "Invalid value for '--port'"),
        (["serve", "--prot", "1"], 2, "No such option"),
    ],
    ids=str,
)
def test_help_and_mistyped_flags(arguments, status, text):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, text in result.output) == (status, True), result.output
