"""The worker's part of `rollserve pull`: fetch the files that a load would, and write the progress as JSON lines."""

import json
import sys
import tempfile
from pathlib import Path

from djl_python.serving import hub
from protocol.config.settings import Options
from protocol.errors import LoadError


def say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main(name: str) -> None:
    say(status="pulling manifest")
    hub.on_download = lambda completed, total: say(
        status=f"pulling {name}", digest=name, total=total, completed=completed
    )
    try:
        with tempfile.TemporaryDirectory() as nowhere:  # so that no folder passes for the id
            folder = hub.locate_model(Path(nowhere), Options(model_id=name))
        if not any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin", "*.gguf")):
            raise LoadError(f"{name} has no weights in safetensors, PyTorch's format or GGUF")
        ending = {"status": "success"}
    except LoadError as error:
        ending = {"error": str(error)}
    hub.on_download = lambda completed, total: None  # a bar reports once more when it is collected
    say(**ending)


if __name__ == "__main__":
    main(sys.argv[1])
