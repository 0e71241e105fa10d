"""Check the GGUF files of our tests against llama.cpp, so that the tests do not only agree with themselves.

    .venv/bin/python -m benchmarks.gguf_conventions [FOLDER_OF_THE_PEERS]

For each family's tiny model, llama.cpp must compute from our file what transformers does from the model.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.comparison import peers
from tests import gguf_files
from tests.djl_python.engine.families import FAMILIES
from tests.djl_python.engine.weights.gguf.models import tiny_model

TOLERANCE = 0.05  # llama.cpp has its GELU as a table of float16. A wrong convention gives more than 1.


@torch.inference_mode()
def main(folder=peers.USUAL_FOLDER):
    peers.install(folder := Path(folder))
    ids, errors = torch.randint(3, 300, (150,), generator=torch.manual_seed(0)), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in FAMILIES:
            path = gguf_files.write(Path(scratch, "model.gguf"), *gguf_files.convert(tiny_model(name)))
            expected = tiny_model(name)(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            found = torch.tensor(peers.ask(folder, "score", path, json.dumps(ids.tolist())))
            errors[name] = (found - expected[:, 0]).abs().max().item()
            print(f"{name}: {errors[name]:.1e}", flush=True)
    sys.exit(", ".join(name for name, error in errors.items() if not error < TOLERANCE) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
