"""As much of the Hugging Face Hub as a download needs, on loopback."""

import hashlib
import http.server
import json
import re
from urllib.parse import unquote, urlsplit

from tests.media_host import MediaHost

COMMIT = "c0ffee" * 6 + "abcd"


class MockHub(MediaHost):
    """`files` has each repository's contents by their paths. `asked` gets the paths that are downloaded."""

    def __init__(self, files):
        super().__init__(files)
        self.RequestHandlerClass = _Handler


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path)
        )
        repository, kind, path = route.groups() if route else (None, None, None)
        files = self.server.files.get(repository)
        if files is None or (kind == "resolve" and path not in files):
            return self._send(b"", 404, {"X-Error-Code": "RepoNotFound" if files is None else "EntryNotFound"})
        if kind == "resolve":
            self.server.asked += [path] * (self.command == "GET")
            return self._send(files[path], 200, {"ETag": _digest(files[path]), "X-Repo-Commit": COMMIT})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()]
        model = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self._send(json.dumps(tree if kind == "tree" else model).encode(), 200, {})

    def _send(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()
