"""OpenVINO GenAI and llama.cpp, in an environment of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.comparison import models
from benchmarks.comparison.workloads import WORKLOADS
from protocol.system.resources import cache_root

USUAL_FOLDER = cache_root() / "peers"
OPENVINO = "OpenVINO"
GGUF_TYPES = {16: ["F16"], 8: ["Q8_0"], 4: ["Q4_0", "Q4_K_M"]}

_PACKAGES = "torch==2.13.0", "openvino-genai", "optimum-intel", "nncf", "llama-cpp-python", "psutil"
_UNWANTED = "torchvision", "openvino-telemetry"  # one cannot load beside a CPU torch; the other reports usage
# Its usual group of 128 does not divide the rows of every model here.
_OPENVINO_FORMATS = {16: ["fp16"], 8: ["int8"], 4: ["int4", "--group-size", "64", "--ratio", "1"]}


def install(folder):
    if not (folder / "bin" / "optimum-cli").exists():
        print("Installing the peers. llama.cpp is compiled for this CPU, which takes minutes.", flush=True)
        pip = folder / "bin" / "python", "-m", "pip"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([*pip, "install", "--quiet", *_PACKAGES], check=True)
        subprocess.run([*pip, "uninstall", "--quiet", "--yes", *_UNWANTED], check=True)


def ask(folder, *arguments):
    """Call a function of `peer_side`."""
    return json.loads(
        _run(folder / "bin" / "python", Path(__file__).with_name("peer_side.py"), *arguments).splitlines()[-1]
    )


def list_peers(kinds, name):
    """For long prompts, which of llama.cpp's two attentions is faster depends on the CPU."""
    attentions = ["", ", plain attention"][: 1 + (WORKLOADS[name].own_words > 512)]
    return [OPENVINO, *(f"llama.cpp {kind}{attention}" for kind in kinds for attention in attentions)]


class Peers:
    """A model is converted for them when it is first needed. `folder` keeps that for later runs."""

    def __init__(self, folder, model):
        install(folder)
        self._folder, self._model, self._converted = folder, model, folder / "converted" / model.replace("/", "--")
        self._converted.mkdir(parents=True, exist_ok=True)

    def gguf(self, kind):
        """Quantized by llama.cpp itself."""
        if not (path := self._converted / f"{kind}.gguf").exists():
            print(f"Converting {self._model} to {kind}", flush=True)
            partial = path.with_suffix(".partial")
            if self._model == models.RANDOM_7B:
                models.write_random_gguf(partial, kind)
            elif kind == "F16":
                models.write_gguf(partial, models.find_checkpoint(self._model, self._folder))
            else:
                ask(self._folder, "quantize", self.gguf("F16"), kind, partial)
            shutil.copy(models.find_tokenizer(self._model), self._converted)
            partial.rename(path)
        return path

    def rate(self, peer, bits, name):
        """Tokens per second. `peer` is one of `list_peers`."""
        if peer == OPENVINO:
            return ask(self._folder, "measure", self._openvino(bits), name)
        kind, _, attention = peer.removeprefix("llama.cpp ").partition(", ")
        return ask(self._folder, "measure", self.gguf(kind), name, attention or "flash")

    def _openvino(self, bits):
        if not (path := self._converted / f"openvino-{bits}").exists():
            print(f"Converting {self._model} for OpenVINO", flush=True)
            export = self._folder / "bin" / "optimum-cli", "export", "openvino", "--task", "text-generation-with-past"
            checkpoint, partial = models.find_checkpoint(self._model, self._folder), path.with_suffix(".partial")
            _run(*export, "--model", checkpoint, "--weight-format", *_OPENVINO_FORMATS[bits], partial)
            partial.rename(path)
        return path


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The peers failed with status {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout
