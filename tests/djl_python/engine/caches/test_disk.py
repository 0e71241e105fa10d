"""The prefix cache on disk: the same bits after a restart, and nothing worse than a miss from any damage."""

import contextlib
import os
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.engine.caches.block_files import BlockFiles
from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.families import family_folder
from tests.djl_python.engine.models import fill_caches_with_nan, generate, open_engine

IDS = random.Random(0).choices(range(3, 300), k=700)


def request(ids=IDS, **fields):
    fields = {"max_new_tokens": 8, "ignore_eos": True, "sampling": Sampling(temperature=1, seed=1)} | fields
    return GenerationRequest(prompt_ids=ids, **fields)


@pytest.fixture
def llama(tmp_path_factory):
    return family_folder("llama", tmp_path_factory.getbasetemp())


def serve(model, folder, requests=None, **options):
    """One worker's life: its answers, and the tokens that it did not compute."""
    with open_engine(model, prefix_cache_dir=str(folder), threads=1, **{"kv_cache_tokens": 2048} | options) as engine:
        fill_caches_with_nan(engine)
        answers = generate(engine, requests or [request()])
        assert not any(each.pool.in_use for each in (engine.scheduler, *engine.scheduler.layer_caches))
        return answers, engine.scheduler.tokens_reused


def blocks_in(folder):
    return sorted(folder.glob("*/" + "?" * 64), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize(("name", "kv_type"), [("llama", "int8"), ("gemma2", "auto"), ("qwen3_5_text", "auto")])
def test_a_restart_finds_the_prompt_and_gives_the_same_bits(name, kv_type, tmp_path, tmp_path_factory):
    model = family_folder(name, tmp_path_factory.getbasetemp())
    answers, reused = serve(model, tmp_path, kv_cache_dtype=kv_type)
    assert (reused, serve(model, tmp_path, [request()] * 2, kv_cache_dtype=kv_type)) == (0, (answers * 2, 2 * 672))
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_other_weights_other_arithmetic_and_another_key_find_nothing(llama, tmp_path):
    serve(llama, folder := tmp_path / "cache")
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert serve(copy, folder)[1] == 672
    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-2, os.SEEK_END)
        weights.write(b"\x00\x3e")
    assert serve(copy, folder)[1] == serve(llama, folder, quantize="int8")[1] == 0
    assert serve(llama, folder, [request(tenant="other")])[1] == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: path.write_bytes(path.read_bytes()[:-4090]),
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(b"\1\2\3\4" + path.read_bytes()[4:]),
        lambda path, other: shutil.copy(other, path),
        lambda path, other: path.unlink(),
    ],
)
def test_a_damaged_block_is_computed_and_written_again(llama, tmp_path, damage):
    answers, _ = serve(llama, tmp_path)
    damage(*blocks_in(tmp_path)[-6:-4])
    for name in ("partial", "usage"):  # as a kill may leave them
        next(tmp_path.iterdir()).joinpath(name).write_bytes(b"\xff" * 9)
    assert [serve(llama, tmp_path) for _ in range(2)] == [(answers, 5 * 32), (answers, 672)]


def test_a_full_disk_costs_only_the_cache(llama, tmp_path, caplog):
    (tmp_path / "blocks-v1").mkdir()
    (tmp_path / "blocks-v1/partial").symlink_to("/dev/full")
    assert serve(llama, tmp_path) == serve(llama, tmp_path)
    assert (caplog.text.count("No space left on device"), blocks_in(tmp_path)) == (2, [])


def test_a_folder_that_cannot_be_private_fails_the_load(llama, tmp_path):
    (tmp_path / "blocks-v1").symlink_to(tmp_path)
    with pytest.raises(LoadError, match=r"option\.prefix_cache_dir: .* a link"):
        serve(llama, tmp_path)


def test_the_limit_keeps_the_start_of_the_latest_prompt(llama, tmp_path):
    serve(llama, tmp_path, [request(IDS[:320])])
    limit = 15.5 * blocks_in(tmp_path)[0].stat().st_size / 1e9
    for _ in range(2):
        _, reused = serve(llama, tmp_path, [request(IDS[-321:])], prefix_cache_dir_gb=limit)
    assert (reused, 12 <= len(blocks_in(tmp_path)) <= 15) == (320, True)
    assert 0 < serve(llama, tmp_path, [request(IDS[:320])], prefix_cache_dir_gb=limit)[1] < 6 * 32


def test_writers_share_the_limit(tmp_path):
    def write(worker):
        files = BlockFiles(tmp_path, 20 * 4096, b"")
        for index in range(100):
            files.write(bytes([worker, index]), [np.zeros(984, np.uint8)], lambda: True)
            assert len(os.listdir(tmp_path / "blocks-v1")) <= 20 + 2  # noqa: PTH208

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(3)))
    assert 17 <= len(blocks_in(tmp_path)) <= 20


@contextlib.contextmanager
def stalled(monkeypatch, name):
    """Each call of that method of the files waits for the end of the block."""
    usual, gate = getattr(BlockFiles, name), threading.Event()
    monkeypatch.setattr(BlockFiles, name, lambda *arguments: gate.wait() and usual(*arguments))
    try:
        yield
    finally:
        gate.set()


def test_a_block_that_is_evicted_while_it_is_written_is_dropped(llama, tmp_path, monkeypatch):
    with (
        open_engine(llama, prefix_cache_dir=str(tmp_path), kv_cache_tokens=736) as engine,
        stalled(monkeypatch, "write"),
    ):
        answers = generate(engine, [request()])
        generate(engine, [request(IDS[::-1])])
    assert serve(llama, tmp_path) == (answers, 0)


def test_a_slow_read_holds_up_no_other_request_and_may_be_cancelled(llama, tmp_path, monkeypatch):
    serve(llama, tmp_path)
    with open_engine(llama, prefix_cache_dir=str(tmp_path), kv_cache_tokens=2048) as engine:
        with stalled(monkeypatch, "read"):
            (waiting,), (other,) = engine.add(request()), engine.add(request([5] * 9))
            while not other.is_removed:
                engine.step()
            assert waiting.num_computed == 0
            engine.remove(waiting)
        generate(engine, [request()])
        assert (engine.scheduler.tokens_reused, engine.scheduler.pool.in_use) == (672, 0)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_any_requests_over_small_pools_get_their_plain_answers(name, tmp_path, tmp_path_factory):
    model = family_folder(name, tmp_path_factory.getbasetemp())
    prompts = st.builds(
        lambda shared, own: IDS[:shared] + own, st.integers(1, 150), st.lists(st.integers(3, 4), max_size=40)
    )
    small = {
        "prefix_cache_dir": str(tmp_path),
        "prefix_cache_dir_gb": 0.001,
        "kv_cache_tokens": 320,
        "prefix_cache_tokens": 64,
    }
    with (
        open_engine(model, threads=1, **small) as engine,
        open_engine(model, enable_prefix_caching=False, threads=1) as plain,
    ):

        @settings(max_examples=25)
        @given(st.lists(st.builds(request, prompts, sequences=st.integers(1, 2)), min_size=1, max_size=4))
        def check(requests):
            assert generate(engine, requests) == generate(plain, requests)
            assert not any(each.pool.in_use for each in (engine.scheduler, *engine.scheduler.layer_caches))

        check()
    assert blocks_in(tmp_path)
