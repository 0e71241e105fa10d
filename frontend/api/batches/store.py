"""Files and batches on disk. An SQLite database holds their objects and each line's result, so a kill loses neither.

One thread makes all calls. A file's content lies beside the database, under its id, and exists before its row does.
"""

import fcntl
import json
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable
from pathlib import Path

from frontend.api.answering import Json
from frontend.api.batches.lines import BatchLine
from frontend.failures import Failure, RouteNotFound
from protocol.errors import LoadError, shorten
from protocol.system.atomic import replace_file

FORMAT_VERSION = 1
_TABLES = """
CREATE TABLE objects (place INTEGER PRIMARY KEY, id TEXT UNIQUE, kind TEXT, tenant TEXT, size INTEGER, json TEXT);
CREATE INDEX objects_by_owner ON objects (tenant, kind);
CREATE TABLE lines (
    batch TEXT, number INTEGER, custom_id TEXT, body BLOB, result BLOB, has_failed INTEGER, PRIMARY KEY (batch, number)
);
"""


class BatchStore:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._files, self._most_bytes = folder / "files", most_bytes
        try:
            self._files.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)  # until the server ends
            (path := folder / "batches.sqlite").touch(0o600)
            self._db = sqlite3.connect(path, check_same_thread=False)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) not in (0, FORMAT_VERSION):
                raise LoadError(f"batch_dir: {path} has format {version}, from a later release")
            self._db.execute("PRAGMA journal_mode=WAL")
            if not version:
                self._db.executescript(f"BEGIN; {_TABLES} PRAGMA user_version={FORMAT_VERSION}; COMMIT;")
            known = {name for (name,) in self._db.execute("SELECT id FROM objects")}
            for file in self._files.glob("*file-*"):
                if version and file.name not in known:  # a kill came before its row
                    file.unlink()
        except BlockingIOError:
            raise LoadError(f"batch_dir: another server uses {folder}") from None
        except (OSError, sqlite3.Error) as error:
            raise LoadError(f"batch_dir: cannot use {folder}: {error}") from None

    def find(self, tenant: str, kind: str, name: str) -> Json:
        query = "SELECT json FROM objects WHERE id = ? AND kind = ? AND tenant = ?"
        if not (row := self._db.execute(query, (name, kind, tenant)).fetchone()):
            raise RouteNotFound(f"There is no {kind} {shorten(name)}")
        found: Json = json.loads(row[0])
        return found

    def list_all(self, tenant: str, kind: str) -> list[Json]:
        """The newest first."""
        query = "SELECT json FROM objects WHERE tenant = ? AND kind = ? ORDER BY place DESC"
        return [json.loads(text) for (text,) in self._db.execute(query, (tenant, kind))]

    def list_batches(self) -> list[tuple[str, Json]]:
        query = "SELECT tenant, json FROM objects WHERE kind = 'batch' ORDER BY place"
        return [(tenant, json.loads(text)) for tenant, text in self._db.execute(query)]

    def check_room(self, tenant: str, size: int) -> None:
        (used,) = self._db.execute("SELECT total(size) FROM objects WHERE tenant = ?", (tenant,)).fetchone()
        if used + size > self._most_bytes:
            raise Failure(f"This key's files would exceed {self._most_bytes} bytes (batch_dir_gb); delete some", 507)

    def upload(self, tenant: str, filename: str, content: bytes) -> Json:
        self.check_room(tenant, len(content))
        with self._db:
            return self._add_file(tenant, filename, "batch", [content])

    def path_of(self, file: Json) -> Path:
        return self._files / str(file["id"])

    def delete_file(self, file: Json) -> None:
        with self._db:
            self._db.execute("DELETE FROM objects WHERE id = ?", (file["id"],))
        self.path_of(file).unlink(missing_ok=True)

    def save(self, tenant: str, batch: Json, lines: Iterable[BatchLine] = ()) -> None:
        """All or nothing. `lines` set the batch's total."""
        with self._db:
            rows = ((batch["id"], *line) for line in lines)
            if (count := self._db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, NULL, NULL)", rows).rowcount) > 0:
                batch["request_counts"]["total"] = count
            self._put(tenant, batch)

    def next_lines(self, batch: Json, after: int, most: int) -> list[BatchLine]:
        query = "SELECT number, custom_id, body FROM lines WHERE batch = ? AND number > ? AND result IS NULL"
        return [
            BatchLine(*row) for row in self._db.execute(f"{query} ORDER BY number LIMIT ?", (batch["id"], after, most))
        ]

    def add_result(self, tenant: str, batch: Json, number: int, result: bytes, has_failed: bool) -> None:
        with self._db:
            query = "UPDATE lines SET body = NULL, result = ?, has_failed = ? WHERE batch = ? AND number = ?"
            self._db.execute(query, (result, has_failed, batch["id"], number))
            batch["request_counts"]["failed" if has_failed else "completed"] += 1
            self._put(tenant, batch)

    def finish(self, tenant: str, batch: Json, changes: Json) -> None:
        """Its results become files, in the order of its lines."""
        query = "SELECT result FROM lines WHERE batch = ? AND has_failed = ? ORDER BY number"
        with self._db:
            for has_failed, count, kind in ((False, "completed", "output"), (True, "failed", "error")):
                if batch["request_counts"][count]:
                    results = (result + b"\n" for (result,) in self._db.execute(query, (batch["id"], has_failed)))
                    file = self._add_file(tenant, f"{batch['id']}_{kind}.jsonl", "batch_output", results)
                    changes = changes | {f"{kind}_file_id": file["id"]}
            self._db.execute("DELETE FROM lines WHERE batch = ?", (batch["id"],))
            self._put(tenant, batch | changes)

    def _add_file(self, tenant: str, filename: str, purpose: str, parts: Iterable[bytes]) -> Json:
        file: Json = {"id": f"file-{secrets.token_hex(16)}", "object": "file", "created_at": int(time.time())}
        replace_file(path := self.path_of(file), parts)
        file |= {"bytes": path.stat().st_size, "filename": filename, "purpose": purpose, "status": "processed"}
        self._put(tenant, file)
        return file

    def _put(self, tenant: str, value: Json) -> None:
        size = value.get("bytes", 0) + 4096 + len(text := json.dumps(value))
        self._db.execute(
            "INSERT INTO objects VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET json = excluded.json",
            (value["id"], value["object"], tenant, size, text),
        )
