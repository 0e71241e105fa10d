"""What it costs to serve four adapters and the base model in one batch, against the base model alone.

    .venv/bin/python -m benchmarks.adapters [RUNNER ...]

The adapters have rank 16 on every linear layer, the most that the defaults allow. Run it on an idle machine.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.comparison.client import SAMPLED, rate
from benchmarks.comparison.report import print_ratio
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS, Workload
from tests.adapters import save_adapter
from tests.support import SMOL, Server, model_folder, write_model

ROUNDS = 5
NAMES = "red", "blue", "green", "grey"
LOADS = {"five streams": Workload(5, 10, 64, 64), "crowd": WORKLOADS["crowd"]}


def main(runners):
    mixed = [SAMPLED | {"model": name} for name in (*NAMES, SMOL)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_model(Path(scratch) / "adapted", model_id=SMOL, enable_lora="true")
        for seed, name in enumerate(NAMES):
            save_adapter(folder / "adapters" / name, model_folder(SMOL), seed, std=0.01, r=16)
        for runner in runners:
            with Server(folder, settings=NO_GUESSES | {"option.runner": runner}) as server:
                for name, load in LOADS.items():
                    pairs = [(rate(server, load, mixed), rate(server, load)) for _ in range(ROUNDS)]
                    print_ratio(f"{runner}, {name}", pairs)


if __name__ == "__main__":
    main(sys.argv[1:] or ["kernels", "packed"])
