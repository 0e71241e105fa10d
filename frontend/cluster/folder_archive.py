"""A model's folder, for nodes that do not have it."""

import os
from pathlib import Path
from typing import NamedTuple, Self

from protocol.errors import LoadError

_MOST_BYTES = 64 * 2**20
_BYTES_FOR_A_FILE = 4096  # however small, which also limits their number


class FolderArchive(NamedTuple):
    folder: Path
    files: dict[Path, bytes] | None  # None if they are too large to send

    @classmethod
    def pack(cls, folder: Path) -> Self:
        """Hidden files, which may hold secrets, stay behind."""
        paths, size = [], 0
        for parent, folders, names in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
            for path in filter(Path.is_file, (Path(parent, name) for name in names if not name.startswith("."))):
                paths.append(path)
                if (size := size + max(path.stat().st_size, _BYTES_FOR_A_FILE)) > _MOST_BYTES:
                    return cls(folder, None)
        return cls(folder, {path.relative_to(folder): path.read_bytes() for path in paths})

    def unpack(self, scratch: Path) -> Path:
        """The folder itself if this machine has it, else a copy."""
        own = ((self.folder / name, content) for name, content in (self.files or {}).items())
        if self.folder.is_dir() and all(path.is_file() and path.read_bytes() == content for path, content in own):
            return self.folder
        if self.files is None:
            raise LoadError(
                f"{self.folder} holds more than {_MOST_BYTES >> 20} MiB, so every node needs it at that path"
            )
        for name, content in self.files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        return scratch
