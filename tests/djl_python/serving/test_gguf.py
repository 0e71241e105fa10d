"""Finding a GGUF file, and serving it."""

import shutil
import subprocess

import pytest

from djl_python.builtin.preview import preview
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.gguf_names import choose, list_models
from protocol.errors import LoadError
from tests import gguf_files
from tests.djl_python.engine.models import generate, open_engine
from tests.djl_python.engine.test_families import scored
from tests.djl_python.engine.weights.gguf.models import tiny_model
from tests.djl_python.serving.test_served_families import assert_same_answers
from tests.gguf_files import Type
from tests.mock_hub import COMMIT, MockHub
from tests.support import ROLLSERVE, Server, model_folder

TEMPLATE = {"tokenizer.chat_template": "{{ bos_token }}{% for each in messages %}{{ each.content }}!{% endfor %}"}
PUBLISHED = ["README.md", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "M.imatrix.gguf", "mtp-M-Q8_0.gguf"]
PUBLISHED += [
    f"M-{tag}.gguf" for tag in ("F16", "BF16", "Q4_0", "IQ4_XS", "Q4_K_M", "Q4_K", "UD-Q4_K_XL", "Q2_K", "UD-Q2_K")
]
PUBLISHED += [f"Q8_0/M-0000{number}-of-00002.gguf" for number in (1, 2)]


def save(path, **options):
    keys = gguf_files.byte_vocabulary(301) | TEMPLATE
    return gguf_files.write(path, *gguf_files.convert(tiny_model("llama")), lambda _: Type.Q4_0, keys, **options)


def source_of(path):
    return Checkpoint(model_folder(str(path))).source


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("Q4_K", ["M-Q4_K.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("M-Q2_K.gguf", ["M-Q2_K.gguf"]),
        ("Q8_0", PUBLISHED[-2:]),
    ],
)
def test_a_tag_names_one_model(tag, chosen):
    assert choose(list_models(PUBLISHED), tag, "a/b", "a/b:{}") == chosen


@pytest.mark.parametrize(
    ("tag", "start", "listed"),
    [
        ("", "several GGUF files.", 10),
        ("Q2_K", "several GGUF files for 'Q2_K'.", 2),
        ("Q5", "no GGUF file for 'Q5'.", 10),
    ],
)
def test_without_a_clear_choice_the_files_are_listed(tag, start, listed):
    with pytest.raises(LoadError) as refusal:
        choose(list_models(PUBLISHED), tag, "a/b", "a/b:{}")
    first, *names = str(refusal.value).splitlines()
    assert (first.startswith(f"a/b has {start} Name one of these, as in a/b:M-"), len(names)) == (True, listed)


def test_a_folder_stands_for_its_one_file(tmp_path, gpt2_folder):
    file = save(tmp_path / "Model (1).GGUF")
    shutil.copy(file, tmp_path / "mmproj-F16.gguf")
    shutil.copy(gpt2_folder / "config.json", tmp_path)  # publishers add the original's
    assert source_of(tmp_path) == file
    shutil.copy(file, tmp_path / "other.gguf")
    with pytest.raises(LoadError, match=r"several GGUF files.*\n  Model \(1\)\.GGUF\n  other\.gguf$"):
        source_of(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert source_of(tmp_path) == tmp_path


def test_a_split_model_is_the_same_model(tmp_path):
    (tmp_path / "split").mkdir()
    save(tmp_path / "split" / "model.gguf", split_max_tensors=9)
    parts, answers = sorted(tmp_path.glob("split/*")), []
    for path in (save(tmp_path / "whole.gguf"), tmp_path / "split", parts[1]):
        with open_engine(model_folder(str(path))) as engine:
            answers += generate(engine, [scored(9)])
    assert answers[0] == answers[1] == answers[2]
    parts[2].unlink()
    with pytest.raises(LoadError, match=r"model-00003-of-00003\.gguf is missing"):
        source_of(parts[0])


def test_a_files_folder_in_the_cache_is_rebuilt_when_either_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache"))
    folder = model_folder(str(file := save(tmp_path / "model.gguf")))
    sound = (folder / "tokenizer.json").read_bytes()
    (folder / "tokenizer.json").write_bytes(sound[::-1])
    assert (model_folder(str(file)) / "tokenizer.json").read_bytes() == sound
    gguf_files.write(file, *gguf_files.convert(tiny_model("qwen3")))
    assert Checkpoint(model_folder(str(file))).config["model_type"] == "qwen3"
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(file / "cannot be written"))
    assert source_of(file) == file


def test_check_reads_the_file(tmp_path):
    file = save(tmp_path / "sha256-0123")  # as in Ollama's store
    report = subprocess.run([ROLLSERVE, "check", file], capture_output=True, text=True, check=True).stdout
    assert "Runner: CPU kernels\n" in report
    for options, cause in (
        ({"rolling_batch": "disable"}, "only for text generation"),
        ({"model_id": "./x.gguf"}, "no such file"),
    ):
        assert cause in preview(tmp_path, {"model_id": str(file)} | options)["findings"][-1].text
    file.write_bytes(file.read_bytes()[:-99])
    assert "it is cut short" in preview(tmp_path, {"model_id": str(file)})["findings"][-1].text


def test_from_the_hub_only_the_chosen_file_is_downloaded_and_the_promises_hold(tmp_path):
    save(tmp_path / "M-Q4_0.gguf", split_max_tensors=12)
    parts = {f"Q4_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    with MockHub({"owner/M-GGUF": parts | {"M-Q8_0.gguf": b"unread", "README.md": b""}}) as hub:
        environment = {"HF_ENDPOINT": hub.url("").rstrip("/"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        assert (
            "\n  M-Q8_0.gguf\n  Q4_0/M-Q4_0-00001-of-00002.gguf\n" in Server("owner/M-GGUF", env=environment).failure()
        )
        with Server("owner/M-GGUF:q4_0", env=environment) as server:
            assert sorted(hub.asked) == sorted(parts)
            chat = {"model": "owner/M-GGUF:q4_0", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
            assert server.http.post("/v1/chat/completions", json=chat).json()["usage"]["prompt_tokens"] == 5
            assert server.http.get("/info").json()["model_sha"] == COMMIT
            hub.files.clear()  # a new worker needs it no more
            assert_same_answers(server, 500)
    check = subprocess.run(
        [ROLLSERVE, "check", "owner/M-GGUF:Q4_0"], capture_output=True, env=server.environment | {"HF_HUB_OFFLINE": "1"}
    )
    assert b"Runner: CPU kernels\n" in check.stdout
