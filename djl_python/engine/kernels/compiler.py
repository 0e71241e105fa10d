"""Decorators that compile kernels, and keep the machine code on disk."""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, compiler, serialize
from numba.extending import intrinsic

from djl_python.engine.kernels.host import FEATURES, IS_ARM, UNIT
from protocol.system.disk_cache import mark_used
from protocol.system.resources import cache_root

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# No fastmath: it would let LLVM reorder sums. No runtime: kernels never allocate, so views need no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

if IS_ARM and numba.config.CPU_FEATURES is None:  # Numba would know only those that LLVM lists
    numba.config.CPU_FEATURES = ",".join(f"+{name}" for name in sorted(FEATURES))

_ROUTINES: list[object] = []  # they own the machine code

# Changes with any kernel, and so with any layout that kernels read.
KERNELS_VERSION = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))) + repr(UNIT).encode()
).hexdigest()[:16]


class _CodeCache(caching.NullCache):  # type: ignore[misc]
    """Numba's own misses a change in another file, needs a folder that it can write, and runs damaged code."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = cache_root() / "kernels" / KERNELS_VERSION

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            stored = self._path(signature, context).read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                mark_used(self._folder)
                return compiler.CompileResult._rebuild(context, *pickle.loads(stored[32:]))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path, code = self._path(signature, compiled.target_context), serialize.dumps(compiled._reduce())
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(path)
        except OSError as error:
            logger.warning("The kernel %s will be compiled at every start: %s", self._name, error)

    def _path(self, signature: Any, context: Any) -> Path:
        identity = signature, numba.__version__, sys.version, context.codegen().magic_tuple()
        return self._folder / f"{self._name}-{fingerprint(identity)}"


def fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def variant(constants: object) -> Callable[[Function], Function]:
    """Like `kernel`, for a function that is defined anew for each set of constants. Caches go by its name."""

    def compile_variant(function: Function) -> Function:
        function.__name__ = function.__qualname__ = f"{function.__name__}_{fingerprint(constants)}"
        return kernel(function)

    return compile_variant


def entry_point(function: Function) -> Function:
    """Compile a kernel that Python calls. It releases the GIL, and is cached with everything it calls."""
    dispatcher = numba.njit(function, **_OPTIONS)
    dispatcher._cache = _CodeCache(function.__name__)
    return cast(Function, dispatcher)


def routine(function: Callable[..., None], kinds: tuple[Any, ...]) -> int:
    """Compile a kernel that others call by its address, which this returns. It is cached as an entry point is."""
    _ROUTINES.append(dispatcher := cast(Any, kernel(function)))
    dispatcher._cache = _CodeCache(function.__name__)
    dispatcher.compile(kinds)
    (compiled,) = dispatcher.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def specialize(function: Any, *examples: Any) -> Callable[..., None]:
    """An entry point for arguments of just these types, which it trusts. Finding them out takes 40 µs of a call."""
    return cast(Callable[..., None], function.compile(tuple(map(numba.typeof, examples))))


def instruction(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Make LLVM IR callable from kernels. `define` maps argument types to a signature and an emitter."""
    return cast(Callable[..., Any], intrinsic(define))
