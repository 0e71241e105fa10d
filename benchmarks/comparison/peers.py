"""OpenVINO GenAI and llama.cpp, in an environment of their own."""

import json
import subprocess
import sys
from pathlib import Path

_PACKAGES = "torch==2.13.0", "openvino-genai", "optimum-intel", "nncf", "llama-cpp-python", "gguf", "psutil"
_UNWANTED = "torchvision", "openvino-telemetry"  # one cannot load beside a CPU torch; the other reports usage


class Peers:
    def __init__(self, folder, model, checkpoint):
        """Installs them and converts the model, unless `folder` has that from an earlier run."""
        self._python = folder / "bin" / "python"
        self._converted = folder / "converted" / model.replace("/", "--")
        if not (folder / "bin" / "optimum-cli").exists():
            print("Installing the peers. llama.cpp is compiled for this CPU, which takes minutes.", flush=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([self._python, "-m", "pip", "install", "--quiet", *_PACKAGES], check=True)
            subprocess.run([self._python, "-m", "pip", "uninstall", "--quiet", "--yes", *_UNWANTED], check=True)
        if not (self._converted / "tokenizer.json").exists():
            print(f"Converting {model} for the peers", flush=True)
            self._run("convert", checkpoint, self._converted)

    def rates(self, bits, name):
        """Tokens per second, by peer."""
        return json.loads(self._run("measure", self._converted, bits, name).splitlines()[-1])

    def _run(self, *arguments):
        command = self._python, Path(__file__).with_name("peer_side.py"), *map(str, arguments)
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"The peers failed with status {done.returncode}:\n{done.stderr[-4000:]}")
        return done.stdout
