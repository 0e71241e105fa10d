"""The local models, their commands, and the server that offers them all. The Hub is a mock."""

import json
import os
import shutil
import subprocess

import ollama
import pytest

from frontend.loading import hub_cache
from protocol import RELEASE
from protocol.system.disk_cache import hold
from tests.mock_hub import COMMIT, MockHub
from tests.support import ROLLSERVE, Server, in_parallel, wait_until

CHAT = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 3}


@pytest.fixture(scope="module")
def hub(tiny_folder):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    files["generation_config.json"] = b'{"max_new_tokens": 3}'
    with MockHub(
        {f"us/{name}": files for name in ("one", "two", "large", "remote")} | {"us/empty": {"config.json": b"{}"}}
    ) as hub:
        yield hub


@pytest.fixture(scope="module")
def environment(hub, tmp_path_factory):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}


def run(environment, *arguments, **options):
    command = [ROLLSERVE, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def server(environment):
    assert run(environment, "pull", "us/one", "us/large").returncode == 0
    settings = {"library_memory_mb": 300, "us/large:required_memory_mb": 4000, "library_idle_seconds": 3}
    with Server("--library", settings=settings, env=environment) as server:
        server.ollama = ollama.Client(server.url)
        yield server


def loaded(server):
    return [each.model for each in server.ollama.ps().models]


def test_a_request_loads_a_local_model_and_never_downloads(server, hub, environment):
    assert [each["id"] for each in server.http.get("/v1/models").json()["data"]] == ["us/large", "us/one"]
    downloads = len(hub.asked)
    answers = in_parallel(lambda name: server.ollama.chat(name, CHAT, options=GREEDY), ["us/one", "us/one:latest"] * 2)
    assert len({each.message.content for each in answers}) == server.log.count("serves us_one") == 1
    assert run(environment, "ps", "--url", server.url).stdout.splitlines()[1].split()[0] == "us/one"
    assert server.http.post("/predictions/us/one", json={"inputs": "a"}).is_success
    assert server.http.post("/v1/completions", json={"model": "us/remote", "prompt": "a"}).status_code == 404
    refusal = server.http.post("/v1/completions", json={"model": "us/large", "prompt": "a"})
    assert (refusal.status_code, "needs about 4000 MB of memory, and there are 300 MB" in refusal.text) == (507, True)
    assert len(hub.asked) == downloads


def test_pull_eviction_idleness_and_delete(server):
    news = list(server.ollama.pull("us/two", stream=True))
    assert (news[-1].status, any(each.completed for each in news)) == ("success", True)
    with pytest.raises(ollama.ResponseError, match="no weights"):
        server.ollama.pull("us/empty")
    server.ollama.generate("us/one")
    server.ollama.generate("us/two")
    assert loaded(server) == ["us/two"]
    wait_until(lambda: not loaded(server) and not server.workers)
    assert server.ollama.delete("us/two").status == "success"
    assert [each.model for each in server.ollama.list().models] == ["us/large", "us/one"]


def test_chat(server, environment):
    first = server.ollama.chat("us/one", CHAT, options=GREEDY).message
    second = server.ollama.chat("us/one", [*CHAT, first, {"role": "user", "content": "More"}], options=GREEDY).message
    for flags in (["--url", server.url], []):
        said = run(environment, "chat", "us/one", "--temperature", 0, *flags, input="Hi\n\nMore\n/clear\nHi\n")
        assert said.stdout == f"{first.content}\n{second.content}\n{first.content}\n", said.stderr


def test_list_rm_and_version(server, environment):
    assert [line.split()[0] for line in run(environment, "list").stdout.splitlines()] == ["NAME", "us/large", "us/one"]
    removal = run(environment, "rm", "us/large", "../us--one")
    assert ("Removed us/large" in removal.stdout, "no local model" in removal.stderr) == (True, True)
    assert run(environment, "--version").stdout == f"rollserve {RELEASE}\n"


def test_gguf_files_go_by_their_tags(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--us--g" / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT)
    for name in ("g-Q4_K_M", "g-Q8_0-00001-of-00002", "g-Q8_0-00002-of-00002", "g-F16-00001-of-00002", "mmproj-f16"):
        (blob := snapshot.parents[1] / name).write_text("1234")
        (snapshot / f"{name}.gguf").symlink_to(blob)
    assert [(each.name, each.size) for each in hub_cache.list_local()] == [("us/g:Q4_K_M", 4), ("us/g:Q8_0", 8)]
    assert (hub_cache.find_local("us/g"), hub_cache.remove_local("hf.co/us/g:q8_0")) == (None, 8)
    assert hub_cache.find_local("us/g").name == "us/g:Q4_K_M"


def test_the_cache_is_pruned_but_for_what_is_held(tmp_path):
    for name in ("weights/idle", "weights/held", "kernels/compiled"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "data").write_bytes(bytes(2 * 10**6))
    environment, held = {"ROLLSERVE_CACHE_DIR": str(tmp_path)}, hold(tmp_path / "weights/held")
    assert run(environment, "cache").stdout.splitlines()[2].split()[:4] == ["weights", "2", "4", "MB"]
    assert "Freed 0 MB" in run(environment, "cache", "prune", "--days", 1).stdout
    assert "Freed 2 MB. 1 entries are in use" in run(environment, "cache", "prune").stdout
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["compiled", "held"]
    os.close(held)


def test_check_tells_the_memory_and_what_will_not_load(tmp_path, tiny_folder):
    folder = shutil.copytree(tiny_folder, tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    result = run({}, "check", folder, tiny_folder, "--set", "m:option.max_model_len=9000")
    bad, good = result.stdout.split("Model ")[1:]
    assert ("but config.json makes it" in bad, "the model's context is 8192" in bad, result.returncode) == (
        True,
        True,
        1,
    )
    assert ("Memory: about 2" in good, "error" in good) == (True, False)
    assert "only m" in run({}, "check", folder, "--set", "n:option.quantize=int8").stderr
