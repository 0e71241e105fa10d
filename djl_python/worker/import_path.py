"""Put the model folder on the import path, without letting it displace our packages or ours hide its modules."""

import builtins
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import protocol

_OURS = "djl_python", "protocol"
_ALIAS = "model_folder"


def add_model_folder(model_dir: Path) -> None:
    sys.path.insert(0, str(model_dir))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(model_dir), os.environ.get("PYTHONPATH")]))
    # Our packages are loaded by now, so they win. For `djl_python` that is right, but `protocol` is a common name.
    package = model_dir / "protocol"
    is_users_package = package.is_dir() and not package.samefile(protocol.__path__[0])
    if is_users_package or package.with_suffix(".py").is_file():
        _redirect_protocol(model_dir)


def _redirect_protocol(model_dir: Path) -> None:
    """Make `import protocol` mean the folder's own module everywhere but in our packages."""
    alias = sys.modules[_ALIAS] = ModuleType(_ALIAS)
    alias.__path__ = [str(model_dir)]
    plain_import = builtins.__import__

    def redirecting(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = (globals or {}).get("__name__", "djl_python")
        if level or name.partition(".")[0] != "protocol" or importer.partition(".")[0] in _OURS:
            return plain_import(name, globals, locals, fromlist, level)
        module = plain_import(f"{_ALIAS}.{name}", globals, locals, fromlist)
        return module if fromlist else module.protocol

    builtins.__import__ = redirecting
