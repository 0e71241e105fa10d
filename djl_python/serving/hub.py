"""Find the folder or GGUF file that `option.model_id` names. If need be, download it from the Hugging Face Hub."""

import glob
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from djl_python.progress import report_progress
from djl_python.serving.gguf.folder import folder_for
from protocol.config.gguf_names import choose, choose_mmproj, list_models, parts_of
from protocol.config.settings import Options, is_off
from protocol.errors import LoadError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "[0-9]_Dense/*", "artifact.metadata"]
_WEIGHTS_BY_PREFERENCE = "model*.safetensors", "pytorch_model*.bin"


class NotDownloaded(LoadError):
    """A GGUF file, which has its config and its weights in one."""


def locate_model(model_dir: Path, options: Options, with_weights: bool = True) -> Path:
    """A folder with a `config.json`. For a GGUF file, that is one in the cache."""
    model_id = options.model_id or "."
    path = model_dir.absolute() / Path(model_id).expanduser()
    if path.is_file():
        return folder_for([path.with_name(name) for name in parts_of(path.name)])
    if path.is_dir():
        if not _prefers_gguf(files := _list_files(path)):
            return path.resolve()
        names = choose(list_models(files), "", str(path), f"option.model_id={path}/{{}}")
        return folder_for([path / name for name in names])
    if model_id.startswith((".", "/", "~")):
        raise LoadError(f"option.model_id: there is no folder {path}, and no such file")
    try:
        return _download(model_id, options, with_weights)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(
            f"Cannot get the model {model_id!r}: it is no folder, and the Hub did not supply it ({cause}). "
            "Check the id, and HF_TOKEN if the model is private or gated."
        ) from None


def locate_mmproj(model: Path, model_dir: Path, options: Options) -> Path | None:
    """The vision tower of a GGUF file: the one that `option.mmproj` names, or else the one beside it."""
    is_in_subfolder = model.parent.parent.parent.name == "snapshots"  # of a repository
    folder = model.parent.parent if is_in_subfolder else model.parent
    if not options.mmproj:
        name = choose_mmproj(path.name for path in folder.iterdir())
        return folder / name if name else None
    if is_off(options.mmproj):
        return None
    for path in (each / Path(options.mmproj).expanduser() for each in (model_dir, folder)):
        if path.is_file():
            return path
    raise LoadError(f"option.mmproj: there is no file {options.mmproj}")


def _list_files(folder: Path) -> list[str]:
    """Publishers give a split model a folder of its own."""
    return [str(path.relative_to(folder)) for pattern in ("*", "*/*.gguf") for path in folder.glob(pattern)]


def _prefers_gguf(files: list[str]) -> bool:
    has_checkpoint = "config.json" in files and any(name.endswith((".safetensors", ".bin")) for name in files)
    return bool(list_models(files)) and not has_checkpoint


def _download(model_id: str, options: Options, with_weights: bool) -> Path:
    report_progress(f"Looking up {model_id}")
    repository, _, tag = model_id.partition(":")
    patterns, snapshot = _SMALL_FILES + (["*.py"] if options.trust_remote_code else []), None
    for weights in () if tag else _WEIGHTS_BY_PREFERENCE if with_weights else ("config.json",):
        # sentence-transformers numbers the folders of its modules
        snapshot = _fetch(repository, options, [*patterns, weights], ignore_patterns=["[!0-9]*/*"])
        if with_weights and any(snapshot.glob(weights)):
            return snapshot
    files = _list_remote(repository, options)
    if snapshot and not _prefers_gguf(files):
        if with_weights and options.has_jvm_engine:
            graph = "model.onnx" if "model.onnx" in files else "onnx/model.onnx"
            return _fetch(repository, options, [graph, f"{graph}_data"])
        return snapshot
    names = choose(list_models(files), tag, repository, f"{repository}:{{}}")
    tower = None if is_off(options.mmproj) else options.mmproj if options.mmproj in files else choose_mmproj(files)
    wanted = [*names, *filter(None, [tower])] * with_weights
    snapshot = _fetch(repository, options, list(map(glob.escape, wanted)) or ["config.json"])
    if not (with_weights or all((snapshot / name).is_file() for name in names)):
        raise NotDownloaded(names[0])
    return folder_for([snapshot / name for name in names])


def _fetch(repository: str, options: Options, patterns: list[str], **more: Any) -> Path:
    from huggingface_hub import snapshot_download  # a local model need not wait for this import

    more |= {"revision": options.revision, "allow_patterns": patterns, "tqdm_class": _DownloadProgress}
    return Path(snapshot_download(repository, **more))


def _list_remote(repository: str, options: Options) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, revision=options.revision)
    except Exception:  # each release has its own errors for a Hub that cannot be reached
        return _list_files(_fetch(repository, options, ["config.json"]))


class _DownloadProgress(tqdm):  # type: ignore[misc]
    """Sends the Hub library's byte count to the frontend, which owns the terminal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)
        super().__init__(*arguments, **options | {"disable": False, "file": io.StringIO()})

    def display(self, *_: Any, **__: Any) -> None:
        if self.unit == "B" and self.total and self.n:
            on_download(int(self.n), int(self.total))


def _report_download(completed: int, total: int) -> None:
    if completed >= 1e6:
        report_progress(f"Downloading: {completed / 1e6:.0f} of {total / 1e6:.0f} MB")


on_download: Callable[[int, int], None] = _report_download  # gets bytes
