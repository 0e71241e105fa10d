"""A server on loopback whose every reply a test writes itself."""

import asyncio
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock


class Exchange(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(self)
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    def reply(self, value=None, status=200, **headers):
        """Without a value, events follow. The body ends when the connection does."""
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name.replace("_", "-"), str(text))
        self.end_headers()
        if value is not None:
            self.wfile.write(json.dumps(value).encode())

    def event(self, value):
        self.wfile.write(b"data: %s\r\n\r\n" % (value if isinstance(value, bytes) else json.dumps(value).encode()))

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def mock_server(answer):
    """`answer` gets each Exchange. The server has a `url`, and lists the exchanges in `seen`."""
    with _Server(("127.0.0.1", 0), Exchange) as server:
        server.answer, server.seen, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def skipped_sleeps(server):
    """`asyncio.sleep` returns at once. Yields the seconds of each call, with the number of requests seen by then."""
    sleeps, sleep = [], asyncio.sleep

    def note(seconds):
        sleeps.extend([(seconds, len(server.seen))] * (seconds > 0))
        return sleep(0)

    with mock.patch("asyncio.sleep", note):
        yield sleeps
