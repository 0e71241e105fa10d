"""Install a model's `requirements.txt` where only its own workers see it.

The place is a virtual environment layered over the server's: pip finds the server's packages there and installs only
what is missing or must differ. So no model can break the server, or another model.
"""

import asyncio
import contextlib
import hashlib
import logging
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from frontend.config.model import ModelConfig
from protocol.errors import LoadError
from protocol.system.disk_cache import hold, make_room
from protocol.system.resources import cache_root

logger = logging.getLogger(__name__)

_HELD: dict[Path, int] = {}  # until the server ends, since a worker may restart at any time

# Run by the base interpreter, which may not be ours.
_CREATE_OVERLAY = """
import pathlib, site, sys, venv
venv.create(sys.argv[1], symlinks=True)
bases = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
packages = next(pathlib.Path(sys.argv[1]).glob("lib/*/site-packages"))
(packages / "base.pth").write_text("".join(f"import site; site.addsitedir({base!r})\\n" for base in bases))
"""


async def prepare_interpreter(config: ModelConfig, offline: bool, report: Callable[[str], None]) -> str:
    """Return the Python that the model's workers run on."""
    named = config.options.python_executable
    base = sys.executable if named in ("python", "python3") else shutil.which(named)
    if not base:
        raise LoadError(f"option.pythonExecutable: there is no program {named}")
    requirements, wheels = config.folder / "requirements.txt", config.folder / "requirements"
    if not requirements.is_file():
        return base

    report(f"Installing {requirements}")
    local_files = [f"{path.name} {path.stat().st_size}" for path in sorted(wheels.glob("*"))]
    identity = repr((base, sys.version, requirements.read_bytes(), local_files))
    overlay = cache_root() / "environments-1" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    python = str(overlay / "bin" / "python")
    flags = ["--find-links", str(wheels)] if wheels.is_dir() else []
    if offline:
        flags += ["--no-index"] if wheels.is_dir() else ["--no-deps"]

    if overlay not in _HELD:
        with contextlib.suppress(OSError):  # creating it fails too, and says why
            _HELD[overlay] = await asyncio.to_thread(hold, overlay)
    if problem := await _run(config.folder, base, "-P", "-c", _CREATE_OVERLAY, str(overlay)):
        raise LoadError(f"Cannot create an environment in {overlay}: {problem.splitlines()[-1]}")
    if problem := await _run(
        config.folder, python, "-P", "-m", "pip", "install", "-q", "-r", str(requirements), *flags
    ):
        logger.warning("Going on, although pip could not install %s:\n%s", requirements, problem)
    await asyncio.to_thread(make_room)
    return python


async def _run(folder: Path, *command: str) -> str | None:
    """Return the command's output if it fails."""
    pipe = asyncio.subprocess
    process = await asyncio.create_subprocess_exec(
        *command, cwd=folder, stdin=pipe.DEVNULL, stdout=pipe.PIPE, stderr=pipe.STDOUT
    )
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    return (output.decode(errors="replace").strip() or "no output") if process.returncode else None
