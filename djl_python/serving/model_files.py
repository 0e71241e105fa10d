"""Hold a worker to the files that its model's first worker loaded, so that the workers of one load never differ.

A file whose stamp is unchanged is the same file, so no start waits for a hash. Digests are made in the background,
for the day that a stamp differs: after a `touch`, a copy, or on another machine.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from djl_python.progress import report_progress
from djl_python.serving.hub import locate_mmproj
from protocol.config.settings import Options
from protocol.errors import LoadError
from protocol.system.file_digests import GGUF_LINK, SMALL_FILE_BYTES, digest_of, list_files, recall_digest, stamp_of
from protocol.wire.messages import FilesChanged, FileState

Files = dict[str, FileState]


class ModelFiles:
    def __init__(self, expected: Files) -> None:
        """`expected` is empty for a model's first worker."""
        self._expected = expected
        self._source: tuple[Path, Path, Options] | None = None
        self._found: Files = {}
        self._hashing = threading.Thread()

    def begin(self, folder: Path, model_dir: Path, options: Options) -> None:
        """Raises FilesChanged. Only the first model that a handler loads is followed."""
        if self._source:
            return
        self._source = folder, model_dir, options
        paths = _list(*self._source)
        self._found = {name: _describe(path) for name, path in paths.items()}
        if self._expected and (name := _first_difference(self._expected, paths)):
            raise FilesChanged(f"The model's files have changed since it was loaded ({name})")
        self._hashing = threading.Thread(target=self._hash, args=[paths], name="digests", daemon=True)
        self._hashing.start()

    def finish(self, needs_digests: bool) -> Files:
        """What was loaded. Raises FilesChanged if that may be a mix of two versions."""
        if not self._source:
            return {}
        while needs_digests and self._hashing.is_alive():
            self._hashing.join(1)
            report_progress()
        if name := _first_difference(self._found, _list(*self._source)):
            raise FilesChanged(f"The model's files changed while it was loading ({name})")
        return dict(self._found)

    def _hash(self, paths: dict[str, Path]) -> None:
        for name, path in paths.items():
            with contextlib.suppress(OSError):
                state = self._found[name]
                digest = state.digest or digest_of(path)
                if stamp_of(path) == state.stamp:
                    self._found[name] = state.model_copy(update={"digest": digest})


_following: ModelFiles | None = None


@contextlib.contextmanager
def following(expected: Files) -> Iterator[ModelFiles]:
    """The block in which a worker loads its handler."""
    global _following
    _following = ModelFiles(expected)
    try:
        yield _following
    finally:
        _following = None


def announce_model(folder: Path, model_dir: Path, options: Options) -> None:
    """Call it before the first of the model's files is read."""
    if _following:
        _following.begin(folder, model_dir, options)


def _list(folder: Path, model_dir: Path, options: Options) -> dict[str, Path]:
    code = {path.name: path for path in folder.glob("*.py")} if options.trust_remote_code else {}
    others = {"model.py": model_dir / "model.py"}  # its formatters run again when a stream is resumed
    if options.chat_template and "{" not in options.chat_template and len(options.chat_template) < 256:
        others["option.chat_template"] = Path(options.chat_template)
    if (link := min(folder.glob(GGUF_LINK), default=None)) and (
        tower := locate_mmproj(link.readlink(), model_dir, options)
    ):
        others["option.mmproj"] = tower
    return list_files(folder) | {name: path for name, path in (code | others).items() if path.is_file()}


def _describe(path: Path) -> FileState:
    try:
        stamp, size = stamp_of(path), path.stat().st_size
        return FileState(size=size, stamp=stamp, digest=digest_of(path) if size <= SMALL_FILE_BYTES else "")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}") from None


def _first_difference(known: Files, paths: dict[str, Path]) -> str | None:
    """The name of a file that is new, gone, or not proven to have the bytes that it had."""
    if odd := known.keys() ^ paths.keys():
        return min(odd)
    return next(
        (name for name in sorted(known, key=lambda name: known[name].size) if _differs(known[name], paths[name])), None
    )


def _differs(known: FileState, path: Path) -> bool:
    try:
        if path.stat().st_size != known.size:
            return True
        if known.size > SMALL_FILE_BYTES and stamp_of(path) == known.stamp:
            return False
        digest = known.digest or recall_digest(known.stamp)
        return not digest or digest_of(path, report_progress) != digest
    except OSError:
        return True
