"""A model folder in the cache for a GGUF file: its config, tokenizer and template as files, and links to its parts."""

import atexit
import contextlib
import fcntl
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from djl_python.engine.models import gguf
from djl_python.engine.weights.gguf.header import GgufFile
from djl_python.progress import report_progress
from djl_python.serving.gguf.tokenizer import Vocabulary
from protocol.errors import LoadError
from protocol.system.disk_cache import hold, make_room
from protocol.system.file_digests import GGUF_LINK, stamp_of
from protocol.system.resources import cache_root

logger = logging.getLogger(__name__)

_SOURCES = sorted(path for package in (gguf.__file__, __file__) for path in Path(package).parent.glob("*.py"))
_VERSION = xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, _SOURCES)))
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_BESIDE = "tokenizer.json"


def folder_for(parts: list[Path]) -> Path:
    """It stays while this process lives. Raises LoadError."""
    for part in parts:
        if not part.is_file():
            raise LoadError(f"{part} is missing: the model is split into {len(parts)} files, which must lie together")
    sources = [path for path in (*parts, parts[0].with_name(_BESIDE)) if path.is_file()]
    key = xxhash.xxh3_128_hexdigest(repr((parts, list(map(stamp_of, sources)), _VERSION)).encode())
    try:
        hold(folder := cache_root() / "gguf" / key)
        if not _is_whole(folder):
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(folder):  # else another worker was faster
                    make_room()
                    _write(folder, parts)
    except OSError as error:
        logger.warning("The tokenizer of %s will be converted at every start: %s", parts[0].name, error)
        atexit.register((temporary := tempfile.TemporaryDirectory(prefix="rollserve-")).cleanup)
        _write(folder := Path(temporary.name), parts)
    return folder


def _digest(folder: Path) -> bytes:
    digest = xxhash.xxh3_128(folder.name.encode())
    for path in sorted(set(folder.iterdir()) - {folder / "lock", folder / "digest"}):
        digest.update(bytes(path.readlink()) if path.is_symlink() else path.read_bytes())
    return digest.digest()


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return (folder / "digest").read_bytes() == _digest(folder)
    return False


def _write(folder: Path, parts: list[Path]) -> None:
    report_progress(f"Reading {parts[0].name}")
    file = GgufFile(parts)
    for name, content in ({"config.json": gguf.read_config(file)} | _text_files(file)).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=2).encode())
    for number, part in enumerate(parts, 1):
        (link := folder / GGUF_LINK.replace("*", f"{number:05}")).unlink(missing_ok=True)
        link.symlink_to(part)
    (folder / "digest").write_bytes(_digest(folder))


def _text_files(file: GgufFile) -> dict[str, Any]:
    metadata, beside = file.metadata, file.path.with_name(_BESIDE)
    tokens, defaults = {}, {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    generation: dict[str, Any] = {
        name: round(value, 6) for name, value in defaults.items() if isinstance(value, int | float)
    }
    try:
        vocabulary = Vocabulary(metadata)
        tokens, generation["eos_token_id"] = vocabulary.special_tokens(), vocabulary.end_ids()
        definition = vocabulary.definition().encode()
    except ValueError as error:
        if not beside.is_file():
            raise LoadError(
                f"Cannot read the tokenizer of {file.path}: {error}. A {_BESIDE} beside the file would take its place"
            ) from None
        logger.warning("%s serves as the tokenizer. The one in the GGUF file cannot be read: %s", beside, error)
        definition = beside.read_bytes()
    files = {"tokenizer.json": definition, "generation_config.json": generation}
    if isinstance(template := metadata.get("tokenizer.chat_template"), str):
        files["chat_template.jinja"] = template.encode()
    return files | {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **tokens}}
