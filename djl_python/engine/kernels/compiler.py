"""Decorators that compile kernels, and keep the machine code on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic

from djl_python.engine.kernels.host import LANES
from protocol.resources import cache_root

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: it would let LLVM reorder sums. No runtime: kernels never allocate, so views need no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _cache_folder() -> Path:
    """Numba notices a change only in a function's own file, so the folder is named after all kernel sources."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cache_root() / "kernels" / f"{hashlib.sha256(sources).hexdigest()[:16]}-{LANES}"


_CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def entry_point(function: Function) -> Function:
    """Compile a kernel that Python calls. It releases the GIL, and is cached with everything it calls."""
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE_FOLDER)
    try:
        return cast(Function, numba.njit(function, cache=True, **_OPTIONS))
    finally:
        numba.config.CACHE_DIR = users_folder


def instruction(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Make LLVM IR callable from kernels. `define` maps argument types to a signature and an emitter."""
    return cast(Callable[..., Any], intrinsic(define))
