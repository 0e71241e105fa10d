"""Which GPUs a process may use, found without torch."""

import itertools
import shutil
import subprocess
from collections.abc import Mapping

GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(environment: Mapping[str, str]) -> list[str]:
    """Their names for `GPUS_VARIABLE`: numbers, or UUIDs if it gives such."""
    chosen, program = environment.get(GPUS_VARIABLE), shutil.which("nvidia-smi", path=environment.get("PATH"))
    if chosen == "" or not program:
        return []
    listing = subprocess.run([program, "--query-gpu=index", "--format=csv,noheader"], capture_output=True, text=True)
    present = [] if listing.returncode else listing.stdout.split()
    if chosen is None or not present:
        return present
    # CUDA stops at the first name that it does not know.
    names = map(str.strip, chosen.split(","))
    return list(itertools.takewhile(lambda name: name in present or name.startswith(("GPU-", "MIG-")), names))
