"""Which files a model or an adapter is read from, and the SHA-256 of each. Those of large files are cached."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from protocol.errors import LoadError
from protocol.system.disk_cache import mark_used
from protocol.system.resources import cache_root

SMALL_FILE_BYTES = 2**20  # hashed in less than a millisecond
GGUF_LINK = "gguf-part-*"  # in the folder that a worker makes for a GGUF file

_CACHE = "digests-v1"
_CHUNK_BYTES = 2**24  # a thread may wait 5 ms for the GIL after each
# By name, since a log or a report that appears in the folder changes no answer.
_SETTINGS_AND_VOCABULARY = (
    *("config*.json", "*_config.json", "modules.json", "normalizer.json", "chat_template.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("chat_template.jinja", "merges.txt", "*.model", "*.spm", "*.tiktoken", GGUF_LINK),
)
_WEIGHTS_BY_PREFERENCE = "model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"


def list_files(folder: Path) -> dict[str, Path]:
    """By their names in the folder. sentence-transformers numbers the folders of its modules."""
    paths = [
        path
        for each in (folder, *folder.glob("[0-9]*_*/"))
        for path in (*_list_weights(each), *(path for name in _SETTINGS_AND_VOCABULARY for path in each.glob(name)))
    ]
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}


def _list_weights(folder: Path) -> list[Path]:
    for name in _WEIGHTS_BY_PREFERENCE:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # its loader says what is bad
                return [
                    index,
                    *(folder / shard for shard in set(json.loads(index.read_bytes())["weight_map"].values())),
                ]
            return [index]
    return []


def stamp_of(path: Path) -> str:
    """It changes whenever the bytes may have. A copy can keep a size and a modification time, but no change time."""
    status = path.stat()
    state = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.sha256(repr(state).encode()).hexdigest()[:32]


def recall_digest(stamp: str) -> str:
    """Of a large file as it was under this stamp, or empty if this machine never finished hashing it."""
    with contextlib.suppress(OSError, ValueError):
        if len(digest := (cache_root() / _CACHE / stamp).read_text()) == 64:
            mark_used(cache_root() / _CACHE / stamp)
            return digest
    return ""


def digest_of(path: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    if path.stat().st_size <= SMALL_FILE_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    if digest := recall_digest(stamp := stamp_of(path)):
        return digest
    hasher, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            hasher.update(chunk[:count])
            on_progress()
    if stamp_of(path) == stamp:
        with contextlib.suppress(OSError):
            (cache_root() / _CACHE).mkdir(parents=True, exist_ok=True)
            (cache_root() / _CACHE / stamp).write_text(hasher.hexdigest())
    return hasher.hexdigest()


def digest_of_folder(folder: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    """The same on every machine that has the same files."""
    try:
        digests = sorted((name, digest_of(path, on_progress)) for name, path in list_files(folder).items())
    except OSError as error:
        raise LoadError(f"Cannot read {folder}: {error}") from None
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
