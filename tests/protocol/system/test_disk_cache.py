"""The cache folder stays within its limit, and never loses what a running server holds."""

import os
import subprocess
import sys

import pytest

from protocol.errors import LoadError
from protocol.system.disk_cache import hold, make_room, mark_used

MEGABYTE = 10**6


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Four of a megabyte each, oldest first, under a limit that holds two."""
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ROLLSERVE_CACHE_GB", "0.0025")
    files = ["weights/a/file", "tokenizers/b", "environments-1/c/lib/file", "kernels/d/file"]
    for name in [*files, "not-ours/file"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(os.urandom(MEGABYTE))
    paths = [tmp_path.joinpath(*name.split("/")[:2]) for name in files]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    return paths


def left(entries):
    return "".join(path.name for path in entries if path.exists())


def test_the_least_recently_used_go_first(entries, tmp_path):
    mark_used(entries[0])
    make_room()
    assert left(entries) == "ad"
    make_room(MEGABYTE)
    assert left(entries) == "a"
    assert (tmp_path / "not-ours/file").exists()


def test_an_entry_stays_for_as_long_as_another_process_holds_it(entries):
    script = "import pathlib, sys, protocol.system.disk_cache as d; print(d.hold(pathlib.Path(sys.argv[1]))); input()"
    command = [sys.executable, "-u", "-c", script, entries[0]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        make_room(9 * MEGABYTE)
        assert left(entries) == "a"
        holder.kill()
    make_room(9 * MEGABYTE)
    assert not left(entries)


def test_holding_an_evicted_entry_makes_it_again(entries):
    make_room()
    os.close(hold(entries[0]))
    assert left(entries) == "acd"


@pytest.mark.parametrize("value", ["ten", "-1", "nan", "5 GB"])
def test_a_limit_that_is_no_number_is_named(monkeypatch, value):
    monkeypatch.setenv("ROLLSERVE_CACHE_GB", value)
    with pytest.raises(LoadError, match="ROLLSERVE_CACHE_GB must be a number of gigabytes"):
        make_room()
