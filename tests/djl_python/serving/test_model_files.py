"""Which changes to a folder make it another model."""

import json
import os
import shutil

import pytest

from djl_python.serving.model_files import ModelFiles
from protocol.config.settings import Options
from protocol.system.file_digests import SMALL_FILE_BYTES
from protocol.wire.messages import FilesChanged

SHARD = "part-1.safetensors"
READ = (
    *(SHARD, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("chat_template.jinja", "preprocessor_config.json", "2_Dense/model.safetensors", "model.py", "own.jinja"),
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache"))
    (folder := tmp_path / "model").joinpath("2_Dense").mkdir(parents=True)
    for name in READ:
        (folder / name).write_bytes(b"a" * (SMALL_FILE_BYTES + 1 if name == SHARD else 9))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": SHARD}}))
    return folder


def load(folder, expected=None, meanwhile=lambda: None):
    files = ModelFiles(expected or {})
    files.begin(folder, folder, Options(chat_template=str(folder / "own.jinja")))
    meanwhile()
    return files.finish(needs_digests=True)


def change_last_byte(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"b")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", READ)
@pytest.mark.parametrize("change", [change_last_byte, os.remove])
def test_each_file_that_is_read_counts(folder, name, change):
    first = load(folder)
    change(folder / name)
    with pytest.raises(FilesChanged, match=name.replace("own.jinja", "option.chat_template")):
        load(folder, first)


def test_a_copy_on_another_machine_is_the_same_model(folder, tmp_path):
    first, copy = load(folder), shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(tmp_path / "cache")
    for name in ("README.md", "results.json", "log.txt", "next.safetensors", "swap.py"):
        (copy / name).touch()
    assert load(copy, first)[SHARD].digest == first[SHARD].digest != ""


def test_a_touched_file_whose_digest_was_never_made_counts_as_changed(folder, tmp_path):
    first = load(folder)
    first[SHARD].digest = ""
    shutil.copy(shutil.move(folder / SHARD, tmp_path), folder)
    load(folder, first)  # the cache has it
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(FilesChanged):
        load(folder, first)


def test_a_change_during_the_load_fails_it(folder):
    with pytest.raises(FilesChanged, match="while it was loading"):
        load(folder, meanwhile=lambda: change_last_byte(folder / "config.json"))
