"""State that a client keeps between requests. A session is a folder, so every worker of a model sees it."""

import json
import re
import shutil
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from djl_python.outputs import Output

_SESSION_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EXPIRATION = "expiration"


class Session:
    def __init__(self, session_id: str, session_root: str | Path, expiration_ts: float | None = None) -> None:
        self.session_id = session_id
        self.files_path = Path(session_root, session_id)
        self.expiration_ts = expiration_ts or float((self.files_path / _EXPIRATION).read_text())

    def put(self, key: str, value: Any) -> None:
        """Store anything that JSON can hold. A reader in another worker sees the old value or the new."""
        draft = self.files_path / f"draft-{uuid.uuid4()}"
        draft.write_bytes(Output._encode_json(value))
        draft.replace(self._path(key, "json"))

    def get(self, key: str, d: Any = None) -> Any:
        path = self._path(key, "json")
        return json.loads(path.read_bytes()) if path.is_file() else d

    def get_as_numpy(self, key: str, shape: Any, dtype: Any = "float32", create: bool = False) -> Any:
        """An array mapped from the session's folder: new and zeroed with `create`, else None if there is none."""
        import numpy as np

        path = self._path(key, "array")
        return np.memmap(path, dtype, "w+" if create else "r+", shape=shape) if create or path.is_file() else None

    def remove(self) -> None:
        shutil.rmtree(self.files_path, ignore_errors=True)

    def _path(self, key: str, kind: str) -> Path:
        return self.files_path / f"{quote(key, safe='')}.{kind}"


class SessionManager:
    def __init__(self, properties: Mapping[str, Any]) -> None:
        self.sessions_path = Path(str(properties.get("sessions_path", "/dev/shm/djl_sessions")).strip())
        self.expiration = float(properties.get("sessions_expiration", 1200))
        self._swept_at = 0.0

    def create_session(self) -> Session:
        self._sweep()
        session = Session(str(uuid.uuid4()), self.sessions_path, time.time() + self.expiration)
        session.files_path.mkdir(0o700, parents=True)
        (session.files_path / _EXPIRATION).write_text(repr(session.expiration_ts))
        return session

    def get_session(self, session_id: str | None) -> Session | None:
        """None for no id, for `NEW_SESSION`, and for a session that has expired."""
        if not session_id or session_id == "NEW_SESSION":
            return None
        session = self._open(session_id)
        if session.expiration_ts > time.time():
            return session
        session.remove()
        return None

    def close_session(self, session_id: str | None) -> None:
        self._open(session_id or "").remove()

    def _open(self, session_id: str) -> Session:
        # The id comes from a client and names a folder, so nothing but a UUID may pass.
        if not (_SESSION_ID.fullmatch(session_id) and (self.sessions_path / session_id / _EXPIRATION).is_file()):
            raise ValueError(f"There is no session {session_id[:80]!r}")
        return Session(session_id, self.sessions_path)

    def _sweep(self) -> None:
        """Remove expired sessions that nobody asked for again, at most once in a session's lifetime."""
        if time.time() - self._swept_at > self.expiration:
            self._swept_at = time.time()
            for marker in self.sessions_path.glob(f"*/{_EXPIRATION}"):
                try:
                    self.get_session(marker.parent.name)
                except (OSError, ValueError):
                    continue  # another worker is creating or removing it
