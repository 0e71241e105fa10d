"""Which GPUs a model gets."""

import pytest

from frontend.config.devices import choose_devices, for_gpus
from protocol.errors import LoadError
from protocol.gpus import visible_gpus
from protocol.properties import Entry

DEGREE = "option.tensor_parallel_degree"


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


def test_keys_for_gpus_displace_those_for_the_cpu():
    chosen = for_gpus(entries({"cpu.minWorkers": "2", "cpu.maxWorkers": "3", "gpu.maxWorkers": "4"}))
    assert ("cpu.minWorkers" in chosen, chosen["cpu.maxWorkers"].value) == (False, "4")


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
