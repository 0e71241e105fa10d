"""A folder's tokenizer, as transformers' AutoTokenizer reads it.

A `tokenizer.json` is not the last word: the tokenizer's class and half a dozen other files can change it, by rules that
differ between releases of transformers. So transformers itself decides, in a process of its own, since it is slow to
import and large. Its answer is cached by the content of all that it was shown.
"""

import contextlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from protocol.errors import LoadError, shorten
from protocol.system.disk_cache import make_room, mark_used
from protocol.system.resources import cache_root

logger = logging.getLogger(__name__)

_CONVERTER = Path(__file__).parents[2] / "djl_python" / "serving" / "text" / "auto_tokenizer.py"
_VOCABULARIES = "tokenizer.json", "tokenizer.model*", "tekken*.json", "vocab.json", "vocab.txt", "*.model"
_OTHER_FILES = (
    *("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("*_vocab.json", "*.codes", "*.spm", "dict.txt", "emoji.json", "word_*.json"),  # of a few classes each
)
# What AutoTokenizer reads of config.json. Models that differ only in the rest share an entry.
_CONFIG_KEYS = "model_type", "model_name", "tokenizer_class", "transformers_version"
_DIGEST_BYTES = 16  # they begin an entry


class Resolved(NamedTuple):
    definition: bytes  # for `Tokenizer`
    special_tokens: dict[str, str]  # as in {"eos_token": "</s>"}, with the defaults of the tokenizer's class


def has_vocabulary(folder: Path) -> bool:
    return bool(_find(folder, _VOCABULARIES))


def names_own_class(folder: Path) -> bool:
    with _naming(folder):
        return bool(_own_class(_read_files(folder)))


def read_tokenizer(folder: Path, trust_remote_code: bool = False) -> Resolved:
    with _naming(folder):
        files = _read_files(folder)
        own_class = _own_class(files)
        # A class from the folder may read any file, so its result is not cached.
        answer = _convert(folder, True) if own_class and trust_remote_code else _convert_cached(files)
    head, _, definition = answer.partition(b"\n")
    notes = json.loads(head)
    if own_class and not trust_remote_code:
        logger.warning("The tokenizer in %s is read without its class %s (option.trust_remote_code)", folder, own_class)
    if notes["warning"]:
        logger.warning("The tokenizer in %s: %s", folder, notes["warning"])
    return Resolved(definition, notes["special_tokens"])


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load the tokenizer in {folder}: {error}") from None


def _find(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _read_files(folder: Path) -> dict[str, bytes]:
    files = {path.name: path.read_bytes() for path in _find(folder, _VOCABULARIES + _OTHER_FILES)}
    if "config.json" in files:
        config = _parse(files, "config.json")
        files["config.json"] = json.dumps({key: config[key] for key in _CONFIG_KEYS if key in config}).encode()
    return files


def _parse(files: dict[str, bytes], name: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(stored := json.loads(files.get(name, b"{}")), dict):
            return stored
    raise ValueError(f"{name} is not a JSON object")


def _own_class(files: dict[str, bytes]) -> str | None:
    mapped = _parse(files, "tokenizer_config.json").get("auto_map")
    names = mapped.get("AutoTokenizer") if isinstance(mapped, dict) else mapped  # a slow class and a fast one
    return shorten(str(names[-1] or names[0])) if names else None


def _convert_cached(files: dict[str, bytes]) -> bytes:
    versions = [importlib.metadata.version(library) for library in ("transformers", "tokenizers")]
    contents = {name: xxhash.xxh3_128_digest(data) for name, data in files.items()}
    key = xxhash.xxh3_128_hexdigest(repr((contents, versions)).encode() + _CONVERTER.read_bytes())
    entry = cache_root() / "tokenizers" / key
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, answer := stored[_DIGEST_BYTES:]):
            mark_used(entry)
            return answer

    with tempfile.TemporaryDirectory() as copy:  # so that nothing outside the key has a say
        for name, data in files.items():
            Path(copy, name).write_bytes(data)
        answer = _convert(Path(copy), False)
    make_room(len(answer))
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.write_bytes(_digest(key, answer) + answer)  # whoever reads half of it finds the digest wrong
    except OSError as error:
        logger.warning("The tokenizer will be converted at every start: %s", error)
    return answer


def _digest(key: str, answer: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key.encode() + answer)


def _convert(folder: Path, runs_code: bool) -> bytes:
    """A line of JSON, and then the definition."""
    done = subprocess.run(
        [sys.executable, "-P", _CONVERTER, folder, *(["--trust-remote-code"] if runs_code else [])],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].replace(f"{folder}/", "")
        raise ValueError(shorten(cause, 600) or f"its conversion ended with status {done.returncode}")
    return done.stdout
