"""The cache folder saves time. Whatever state it is in, the answers are the same."""

import gc
import shutil

import psutil
import pytest

from djl_python.engine.kernels.compiler import entry_point
from protocol.wire.generation import GenerationRequest
from tests.djl_python.engine.models import generate, open_engine, save_tiny_model

REQUEST = GenerationRequest(prompt_ids=list(range(40)), max_new_tokens=3, ignore_eos=True)
OTHERS = "lock", "source"
DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:99] + bytes([data[99] ^ 64]) + data[100:],
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model(tmp_path / "model", "llama")


def answer(folder):
    with open_engine(folder) as engine:
        return generate(engine, [REQUEST])


def files_in(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*") if path.is_file() and path.name not in OTHERS}


def compiles():
    """Whether a new process would have to."""
    double = entry_point(lambda number: 2 * number)
    assert double(21) == 42
    return bool(double.stats.cache_misses)


def test_a_second_start_maps_what_the_first_wrote(cache, folder):
    expected, written = (compiles(), answer(folder)), files_in(cache)
    assert (not compiles(), answer(folder)) == expected
    assert files_in(cache) == written
    with open_engine(folder):
        mapped = {region.path for region in psutil.Process().memory_maps()}
    assert set() < {str(path) for path in files_in(cache / "weights")} <= mapped


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_made_again(cache, folder, damage):
    expected = compiles(), answer(folder)
    for path in files_in(cache):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert (compiles(), answer(folder)) == expected
    assert not compiles()


def test_a_folder_that_cannot_be_written_costs_a_warning(cache, folder, monkeypatch, caplog):
    expected = compiles(), answer(folder)
    # Permissions would not stop root.
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(folder / "config.json" / "cache"))
    assert (compiles(), answer(folder)) == expected
    assert caplog.text.count("packed at every start") == caplog.text.count("compiled at every start") == 1


def test_new_weights_under_the_old_name_replace_the_packed_ones(cache, folder):
    before = answer(folder)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
    assert answer(folder) != before
    assert len(list((cache / "weights").iterdir())) == 1


def test_the_packed_weights_of_a_deleted_model_go_with_the_next_new_one(cache, folder):
    answer(folder)
    answer(folder.rename(folder.with_name("other")))
    assert len(list((cache / "weights").iterdir())) == 1


def test_a_burst_gives_its_memory_back(folder):
    save_tiny_model(folder, "llama", head_dim=64)  # so that a block is whole pages
    with open_engine(folder, prefix_cache_tokens=64) as engine:
        generate(engine, [REQUEST.model_copy(update={"prompt_ids": [first] * 128}) for first in range(8)])
    assert [sum(block.any() for block in pages[:99]) for pages in engine.runner.pages.arrays] == [2, 2]


def test_a_full_cache_keeps_the_weights_of_a_running_model(cache, folder, tmp_path, monkeypatch):
    def cached():
        gc.collect()
        return {link.resolve().parent.name for link in cache.glob("weights/*/source")}

    monkeypatch.setenv("ROLLSERVE_CACHE_GB", "0")
    with open_engine(folder):
        for name in ("second", "third"):
            answer(shutil.copytree(folder, tmp_path / name))
            assert cached() == {"model", name}
