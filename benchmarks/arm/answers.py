"""Runs on either CPU, without torch. It reads `[folder, options, requests]` as JSON, and writes their picks."""

import contextlib
import json
import sys
from pathlib import Path

from djl_python.engine.kernels.host import UNIT
from djl_python.engine.loading import load_engine
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import DeviceOptions, Options
from protocol.wire.generation import GenerationRequest

if __name__ == "__main__":
    folder, options, requests = json.load(sys.stdin)
    with contextlib.closing(load_engine(Checkpoint(Path(folder)), Options(**options), DeviceOptions())) as engine:
        picks = {engine.add(GenerationRequest(**request))[0]: [] for request in requests}
        while not engine.is_idle:
            for result in engine.step():
                picks[result.sequence].append(result.sampled[:3])
    json.dump([UNIT.name, list(picks.values())], sys.stdout)
