"""Find the folder that `option.model_id` names, downloading it from the Hugging Face Hub if need be."""

import io
from pathlib import Path
from typing import Any

from tqdm import tqdm

from djl_python.progress import report_progress
from protocol.config.settings import Options
from protocol.errors import LoadError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "[0-9]_Dense/*", "artifact.metadata"]
_WEIGHTS_BY_PREFERENCE = "model*.safetensors", "pytorch_model*.bin"


def locate_model(model_dir: Path, options: Options, with_weights: bool = True) -> Path:
    model_id = options.model_id or "."
    folder = model_dir / Path(model_id).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if model_id.startswith((".", "/", "~")):
        raise LoadError(f"option.model_id: there is no folder {folder}")
    return _download(model_id, options, _WEIGHTS_BY_PREFERENCE if with_weights else ("config.json",))


def _download(model_id: str, options: Options, weight_patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download  # a local model need not wait for this import

    report_progress(f"Looking up {model_id}")
    patterns = _SMALL_FILES + (["*.py"] if options.trust_remote_code else [])
    try:
        for weights in weight_patterns:
            snapshot = snapshot_download(
                model_id,
                revision=options.revision,
                allow_patterns=[*patterns, weights],
                ignore_patterns=["[!0-9]*/*"],  # sentence-transformers numbers the folders of its modules
                tqdm_class=_DownloadProgress,
            )
            if any(Path(snapshot).glob(weights)):
                break
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(
            f"Cannot get the model {model_id!r}: it is no folder, and the Hub did not supply it ({cause}). "
            "Check the id, and HF_TOKEN if the model is private or gated."
        ) from None
    return Path(snapshot)


class _DownloadProgress(tqdm):  # type: ignore[misc]
    """Sends the Hub library's byte count to the frontend, which owns the terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"disable": False, "file": io.StringIO()})

    def display(self, *_: Any, **__: Any) -> None:
        if self.unit == "B" and self.total and self.n >= 1e6:
            report_progress(f"Downloading: {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")
