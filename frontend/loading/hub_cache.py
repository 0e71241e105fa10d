"""The models on this machine, which are those in the Hugging Face Hub's own cache."""

import asyncio
import contextlib
import json
import re
import shutil
import sys
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from frontend.config.urls import DEFAULT_TAG, NoSuchModel
from protocol.config.gguf_names import choose, list_models, parts_of
from protocol.errors import LoadError, shorten

_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(:\w[\w./-]{0,255})?", re.ASCII)
_QUANTIZATION = re.compile(r"(?i)(?<![a-z0-9])((?:ud-)?(?:[it]?q\d\w*|b?f16|f32|mxfp4\w*))(?:-\d{5}-of-\d{5})?\.gguf$")


class LocalModel(NamedTuple):
    name: str  # the Hub's id, and for a GGUF file its tag
    path: Path  # the snapshot, or the file
    files: list[Path]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def modified(self) -> float:
        return max(file.stat().st_mtime for file in self.files)

    @property
    def format(self) -> str:
        return "gguf" if ":" in self.name else "safetensors"


def list_local() -> list[LocalModel]:
    return [model for folder in sorted(_root().glob("models--*")) for model in _models_in(folder)]


def find_local(name: str) -> LocalModel | None:
    """A repository with one GGUF file needs no tag."""
    if not _ID.fullmatch(name := name.removeprefix("hf.co/").removesuffix(DEFAULT_TAG)):
        return None
    repository, _, tag = name.partition(":")
    models = list(_models_in(_folder_of(repository)))
    if exact := [model for model in models if model.name.lower() == name.lower()]:
        return exact[0]
    files = {model.path.name: model for model in models if model.format == "gguf"}
    with contextlib.suppress(LoadError):
        return files[choose(list(files), tag, repository, "{}")[0]]
    return None


def remove_local(name: str) -> int:
    """Returns the bytes that it held. Without a tag, all of the repository goes, also a download that was cut off."""
    if ":" not in (bare := name.removesuffix(DEFAULT_TAG)) and _ID.fullmatch(bare) and _folder_of(bare).is_dir():
        size = sum(path.lstat().st_size for path in _folder_of(bare).rglob("*") if not path.is_dir())
        shutil.rmtree(_folder_of(bare))
        return size
    if not (model := find_local(name)):
        raise NoSuchModel(f"There is no local model {shorten(name)}; rollserve list shows those that there are")
    size, blobs = model.size, {file.resolve() for file in model.files}
    for link in list(_folder_of(model.name.partition(":")[0]).glob("snapshots/**/*")):
        if link.resolve() in blobs:
            link.unlink()
    for blob in blobs:
        blob.unlink(missing_ok=True)
    return size


async def pull(name: str, environment: Mapping[str, str]) -> AsyncGenerator[dict[str, Any]]:
    """Its progress, in Ollama's words. Only the worker's packages know which files a model needs."""
    if not _ID.fullmatch(name := name.removeprefix("hf.co/").removesuffix(DEFAULT_TAG)):
        raise NoSuchModel(f"{shorten(name)!r} is no Hub id, such as owner/repo or owner/repo:Q4_K_M")
    pipe, command = asyncio.subprocess.PIPE, (sys.executable, "-P", "-m", "djl_python.builtin.pull", name)
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, env=environment)
    try:
        while process.stdout and (line := await process.stdout.readline()):
            if "error" in (news := json.loads(line)):
                raise NoSuchModel(news["error"])
            yield news
        if await process.wait():
            raise LoadError(f"The download of {name} ended with status {process.returncode}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def _root() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE  # a server without a library need not wait for this import

    return Path(HF_HUB_CACHE)


def _folder_of(repository: str) -> Path:
    return _root() / f"models--{repository.replace('/', '--')}"


def _models_in(folder: Path) -> Iterator[LocalModel]:
    """Those of its main branch whose weights are whole."""
    repository = folder.name.removeprefix("models--").replace("--", "/")
    try:
        snapshot = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
        names = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
        indexes = [name for name in ("model.safetensors.index.json", "pytorch_model.bin.index.json") if name in names]
        shards = [set(json.loads((snapshot / name).read_bytes())["weight_map"].values()) for name in indexes]
    except (OSError, ValueError, LookupError):
        return
    if "config.json" in names and any(
        each <= names for each in ({"model.safetensors"}, {"pytorch_model.bin"}, *shards)
    ):
        yield LocalModel(repository, snapshot, [snapshot / name for name in names if not name.endswith(".gguf")])
    files = [name for name in list_models(names) if set(parts_of(name)) <= names]
    tags = [match[1] if (match := _QUANTIZATION.search(name)) else name for name in files]
    for name, tag in zip(files, tags, strict=True):
        parts = [snapshot / part for part in parts_of(name)]
        yield LocalModel(f"{repository}:{tag if tags.count(tag) == 1 else name}", parts[0], parts)
