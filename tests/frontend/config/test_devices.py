"""Where a model and its requests go."""

import dataclasses

import pytest

from frontend.batching.affinity import RecentPrefixes, name_prefixes
from frontend.cluster.folder_archive import FolderArchive
from frontend.config.devices import choose_devices
from frontend.config.model import ModelSource, read_model_config
from frontend.config.server import Cluster, read_server_config
from protocol.config.properties import Entry
from protocol.errors import LoadError
from protocol.system.resources import visible_gpus

DEGREE = "option.tensor_parallel_degree"
STAGES = "option.pipeline_parallel_degree"


def entries(keys):
    return {key: Entry(value, "a file") for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "groups", "implied"),
    [
        ({}, ["abcd"], "4"),
        ({DEGREE: "max "}, ["abcd"], "4"),
        ({DEGREE: "0"}, ["a", "b", "c", "d"], None),
        ({DEGREE: "2"}, ["ab", "cd"], None),
        ({DEGREE: "3"}, ["abc"], None),
        ({DEGREE: "8"}, ["abcd"], None),
        ({STAGES: "2"}, ["abcd"], "2"),
        ({STAGES: "2", DEGREE: "1"}, ["ab", "cd"], None),
        ({STAGES: "2", DEGREE: "8"}, ["abcd"], None),
        ({DEGREE: "1", "load_on_devices": "gpu3; 1;"}, ["d", "b"], None),
        ({DEGREE: "max", "load_on_devices": "-1"}, [], "1"),
    ],
)
def test_groups(keys, groups, implied):
    devices = choose_devices(entries(keys), "abcd", is_language_model=True)
    assert list(map("".join, devices.groups)) == groups
    assert devices.implied.get(DEGREE, [None])[0] == implied
    assert (devices.hides_gpus, bool(devices.findings)) == (not groups, keys.get(DEGREE) == "8")


def test_a_gpu_that_is_not_there_is_named_unless_there_is_none():
    assert not choose_devices(entries({"load_on_devices": "0;4"}), "", True).groups
    with pytest.raises(LoadError, match=r"load_on_devices: .* below 4 .* '0;4' \(from a file\)"):
        choose_devices(entries({"load_on_devices": "0;4"}), "abcd", True)


def on_a_cluster(folder, content, **overrides):
    (folder / "serving.properties").write_text(content)
    server = dataclasses.replace(read_server_config({}), cluster=Cluster(cpus=8, gpus=4))
    return read_model_config(ModelSource(str(folder), "m", None, entries(overrides)), folder, server)


def test_keys_for_gpus_beat_others_of_their_source_and_no_stronger_one(tmp_path):
    file = "cpu.minWorkers=2\nmaxWorkers=3\ngpu.maxWorkers=4"
    settings = on_a_cluster(tmp_path, file).settings
    assert (settings.min_workers, settings.max_workers) == (1, 4)
    assert on_a_cluster(tmp_path, file, maxWorkers="5").settings.max_workers == 5
    with pytest.raises(LoadError, match=r"gpu\.minWorkers: "):
        on_a_cluster(tmp_path, "gpu.minWorkers=x")


@pytest.mark.parametrize(
    ("line", "degree"),
    [
        ("", "4"),
        ('option.ray_resources={"GPU": 2}', "2"),
        ('option.ray_resources={"GPU": 0}', None),
        ("option.task=text-embedding", None),
        ("option.quantize=int8", None),
    ],
)
def test_the_degree_follows_the_gpus_that_a_worker_will_use(tmp_path, line, degree):
    config = on_a_cluster(tmp_path, f"option.model_id=a/b\n{line}")
    assert (config.handler_properties().get("tensor_parallel_degree"), bool(config.devices.groups)) == (
        degree,
        bool(degree),
    )


def test_a_folder_too_large_to_copy_must_be_on_the_node(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / ".env").write_text("SECRET=1")
    assert FolderArchive.pack(folder).files == {}
    with (folder / "weights").open("wb") as file:
        file.truncate(65 * 2**20)
    archive = FolderArchive.pack(folder)
    assert archive.unpack(tmp_path) == folder
    folder.rename(tmp_path / "elsewhere")
    with pytest.raises(LoadError, match="more than 64 MiB"):
        archive.unpack(tmp_path)


def test_prefixes_draw_no_request_of_another_tenant_or_adapter():
    (recent := RecentPrefixes()).add(name_prefixes(range(600), "a", None))
    asked = (range(300), "a", None), (range(100), "a", None), (range(600), "b", None), (range(600), "a", "x")
    assert [recent.count(name_prefixes(*each)) for each in asked] == [2, 0, 0, 0]


@pytest.mark.parametrize(
    ("script", "chosen", "gpus"),
    [
        ("seq 0 2", None, ["0", "1", "2"]),
        ("seq 0 2", "2, GPU-ab,-1,0", ["2", "GPU-ab"]),
        ("seq 0 2", "", []),
        ("echo No devices were found; exit 6", "0", []),
    ],
)
def test_visible_gpus(tmp_path, script, chosen, gpus):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    assert visible_gpus({"PATH": str(tmp_path)} | ({} if chosen is None else {"CUDA_VISIBLE_DEVICES": chosen})) == gpus
