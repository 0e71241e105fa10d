"""A load that finds the disk full fails with 507, on which SageMaker unloads another model and tries again."""

import errno
import shutil
from pathlib import Path

from protocol.errors import LoadError


def check_room(folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, f"its {size} bytes do not fit on the disk")


def failed_load(message: str, cause: Exception, otherwise: type[LoadError] = LoadError) -> LoadError:
    is_full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return LoadError(message, 507) if is_full else otherwise(message)
