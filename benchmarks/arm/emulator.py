"""A Python for aarch64 from Debian's packages, which QEMU's user mode runs on this machine."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

from protocol.system.resources import cache_root

FOLDER = cache_root() / "aarch64"
CPUS = {"i8mm": "max,sve=off,pauth-impdef=on", "dotprod": "neoverse-n1", "neon": "cortex-a72"}  # as QEMU names them
_PACKAGES = "numba", "llvmlite", "numpy", "pydantic", "psutil", "xxhash", "msgpack", "gguf", "pytest"


def install():
    if not shutil.which("qemu-aarch64"):
        sys.exit("This needs qemu-aarch64: apt-get install qemu-user")
    if (FOLDER / "site").exists():
        return
    apt = FOLDER / "apt"
    for name in ("lists/partial", "archives/partial"):
        (apt / name).mkdir(parents=True, exist_ok=True)
    settings = {"APT::Architecture": "arm64", "APT::Architectures::": "arm64", "Dir::State::status": os.devnull}
    settings |= {"Dir::State": apt, "Dir::Cache": apt, "APT::Sandbox::User": "root"}
    get = "apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())
    subprocess.run([*get, "update"], check=True)
    subprocess.run([*get, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True)
    for package in apt.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, FOLDER / "root"], check=True)
    version = (FOLDER / "root/usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_27", "_2_28", "_2_34")]
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"--python-version={version}"
    wanted = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
    subprocess.run([*pip, *platforms, "--target", FOLDER / "site", *wanted], check=True)


def python(cpu, *arguments, **options):
    command = "qemu-aarch64", "-cpu", CPUS[cpu], "-L", FOLDER / "root", FOLDER / "root/usr/bin/python3", *arguments
    own = {"PYTHONPATH": f"{FOLDER / 'site'}:{os.curdir}", "ROLLSERVE_CACHE_DIR": str(FOLDER / "cache")}
    return subprocess.run(command, env=os.environ | own, check=True, **options)
