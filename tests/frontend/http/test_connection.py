"""HTTP as clients really speak it, on raw sockets."""

import contextlib
import gzip
import http.client
import json
import socket
import ssl
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from frontend.api.app import route_table
from tests.support import HANDLERS, Server, in_parallel, wait_until, write_model

MOST_BYTES = 3 * 2**20
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
PING = b"GET /ping HTTP/1.1\r\n\r\n"
GZIP = {"Content-Encoding": "gzip"}
# The keep-alive time is no setting, and is ten minutes.
SHORT_KEEP_ALIVE = "from frontend.http import listener; listener._KEEP_ALIVE_SECONDS = 2; import frontend.__main__"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("store") / "echo", (HANDLERS / "inspector.py").read_text())
    with Server(folder, settings={"max_request_size": MOST_BYTES}) as server:
        yield server
        assert "WARNING" not in server.log
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def impatient():
    command = sys.executable, "-c", SHORT_KEEP_ALIVE, "serve", "--port", "0"
    settings = {"client_timeout": 0.5, "max_request_size": 1000, "option.max_rolling_batch_size": 1}
    with Server(HANDLERS / "rolling", settings=settings, command=command) as server:
        yield server
        assert "Traceback" not in server.log


class Wire(contextlib.AbstractContextManager):
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def reply(self):
        """The status and the body, which must have a length. The headers stay here."""
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        return status, self.file.read(int(self.headers.get("content-length", 0)))

    def echo(self):
        status, body = self.reply()
        assert status == 200, body
        return dict(json.loads(body)["content"])["data"].encode("latin-1")

    def drip_until_closed(self, byte):
        """Fails if the server takes them for 20 s."""
        with pytest.raises(OSError):
            for _ in range(400):
                self.send(byte)
                time.sleep(0.05)


def post(body, headers=b"", chunk_size=None, start=b"POST /invocations HTTP/1.1"):
    """The head, and the body as it is sent."""
    if not chunk_size:
        return b"%s\r\n%sContent-Length: %d\r\n\r\n" % (start, headers, len(body)), body
    chunks = [body[at : at + chunk_size] for at in range(0, len(body), chunk_size)]
    framed = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    return b"%s\r\n%sTransfer-Encoding: chunked\r\n\r\n" % (start, headers), framed


def script(*actions, **options):
    return b"".join(post(json.dumps({"script": actions}).encode(), **options))


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("offer", [H2C, b"connection: keep-alive, upgrade\r\nupgrade: websocket\r\n"])
def test_an_upgrade_is_declined_wherever_the_packets_end(server, offer, chunk_size):
    request = b"".join(post(b"a body", offer, chunk_size))
    with Wire(server) as wire:
        for cut in [0, 30, *range(len(request) - 30, len(request))]:
            wire.send(request[:cut])
            server.http.get("/live")  # by now the server has read that
            wire.send(request[cut:])
            assert wire.echo() == b"a body"


def test_upgrades_that_are_pipelined_large_empty_or_last(server):
    bodies = [b"GET /ping HTTP/1.1\r\n\r\n", b"", b"x" * 300_000, b"last"]
    offers = [H2C] * 3 + [H2C.replace(b"Upgrade,", b"close, Upgrade,")]
    with Wire(server) as wire, ThreadPoolExecutor(1) as sender:
        sender.submit(wire.send, b"".join(part for each in map(post, bodies, offers) for part in each))
        assert [wire.echo() for _ in bodies] == bodies
        assert wire.file.read() == b""


@pytest.mark.parametrize("offer", [b"", H2C])
def test_a_client_that_waits_for_100_continue(server, offer):
    with Wire(server) as wire:
        head, body = post(b"a body", offer + b"Expect: 100-continue\r\n")
        for _ in range(2):
            wire.send(head)
            assert wire.reply() == (100, b"")
            wire.send(body)
            assert wire.echo() == body
        wire.send(head.replace(b"/invocations", b"/nowhere"))
        # Else its next request would be taken for the body that it was spared.
        assert (wire.reply()[0], wire.headers["connection"], wire.file.read()) == (404, "close", b"")


def test_a_client_that_closes_after_each_request_learns_why_its_upload_was_refused(server):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/invocations", bytes(2**25))
    assert (refusal.value.status, b"max_request_size" in refusal.value.read()) == (413, True)


def test_targets_as_proxies_and_joined_urls_make_them(server):
    with Wire(server) as wire:
        for target in (b"http://test/invocations", b"//invocations", b"/invocations/", b"/predictions//echo/?a=//"):
            wire.send(b"".join(post(b"a body", start=b"POST %s HTTP/1.1" % target)))
            assert wire.echo() == b"a body"
        wire.send(b"GET http://test HTTP/1.1\r\n\r\n")
        assert wire.reply()[0] == 200
        wire.send(b"HEAD /ping/ HTTP/1.1\r\n\r\n" + PING)
        assert wire.file.readline().startswith(b"HTTP/1.1 200")
        http.client.parse_headers(wire.file)
        assert wire.reply()[0] == 200
    assert server.http.get("/ui/", follow_redirects=True).url.path == "/ui"


def test_a_stream_to_http_1_0_has_no_chunks(impatient):
    with Wire(impatient) as wire:
        wire.send(script("a", {"sleep": 0.1}, "b", start=b"POST /invocations HTTP/1.0"))
        assert (wire.reply()[0], wire.headers["transfer-encoding"], wire.file.read()) == (200, None, b"ab")


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        (b"GET /ping HTTP/1.1\r\n" + b"a: b\r\n" * 1001 + b"\r\n", 431, "1000 headers"),
        (b"GET /ping HTTP/1.1\r\n" + b"a: b\r\n" * 1002, 431, "1000 headers"),
        (post(b"", chunk_size=1)[0] + b"0\r\n" + b"a: b\r\n" * 1002, 431, "1000 headers"),
        (post(b"", chunk_size=1)[0] + b"z\r\n", 400, "chunk size"),
        (b"CONNECT test:1 HTTP/1.1\r\n\r\n", 400, "not a proxy"),
    ],
    ids=["headers", "endless headers", "trailers", "chunk", "connect"],
)
def test_what_no_route_can_be_asked_is_refused_with_its_cause(server, request_, status, cause):
    with Wire(server) as wire:
        wire.send(request_)
        got, body = wire.reply()
        assert (got, cause in json.loads(body)["message"]) == (status, True)


def test_tiny_chunks_and_long_pipelines_arrive_whole_and_in_order(server):
    body, paths = bytes(range(256)) * 1000, [f"/{number}" for number in range(3000)]
    requests = b"".join(post(body, chunk_size=1)) + "".join(f"GET {path} HTTP/1.1\r\n\r\n" for path in paths).encode()
    with Wire(server) as wire, ThreadPoolExecutor(1) as sender:
        sender.submit(wire.send, requests)
        assert wire.echo() == body
        assert [json.loads(wire.reply()[1])["message"].split()[-1] for _ in paths] == paths


def test_a_pipeline_is_read_no_faster_than_it_is_answered(server):
    """The kernel holds a few megabytes of it."""
    with Wire(server) as wire:
        wire.socket.setblocking(False)
        flood, sent = PING * 10_000, 0
        for _ in range(2000):
            with contextlib.suppress(BlockingIOError):
                sent += wire.socket.send(flood[sent % len(PING) :])
            wire.socket.settimeout(20)
            assert (wire.reply()[0], sent < 2**25) == (200, True)
            wire.socket.setblocking(False)


def test_a_client_that_leaves_ends_the_first_of_its_pipelined_requests(impatient, tmp_path):
    with Wire(impatient) as holder:
        holder.send(script("a", {"until": str(tmp_path / "gate")}))
        assert holder.reply()[0] == 200
        try:
            with Wire(impatient) as wire:
                wire.send(script("b") + PING)
                wait_until(lambda: impatient.metric("QueueDepth"))
            wait_until(lambda: not impatient.metric("QueueDepth"))
        finally:
            (tmp_path / "gate").touch()


def test_gzip_in_every_spelling(server):
    body = bytes(range(256)) * 5000
    members = b"".join(map(gzip.compress, (body[:10], b"", body[10:])))
    for encoding, content in (
        ("gzip", gzip.compress(body)),
        ("X-GZip", gzip.compress(body, 0)),
        ("identity, gzip", members),
        ("gzip", (members[at : at + 7] for at in range(0, len(members), 7))),
        ("Identity", body),
    ):
        seen = server.http.post("/invocations", content=content, headers={"Content-Encoding": encoding}).json()
        assert seen["content"] == [["data", body.decode("latin-1")]]
        assert "content-encoding" not in seen["properties"]
        assert int(seen["properties"].get("content-length", len(body))) == len(body)
    assert server.http.get("/models", headers=GZIP).status_code == 200
    reply = server.http.post("/models", content=gzip.compress(b'{"url": "/no/such/folder"}'), headers=GZIP)
    assert "/no/such/folder" in reply.text


def test_gzip_that_is_damaged_or_too_large(server):
    whole = gzip.compress(b"a body")
    for content, status, cause in (
        (b"a body", 400, "incorrect header check"),
        (whole[:-1], 400, "cut short"),
        (whole[:-8] + bytes(8), 400, "incorrect data check"),
        (whole + b"and more", 400, "cannot be unpacked"),
        (gzip.compress(b"") * 5000, 400, "4096 members"),
        (gzip.compress(bytes(MOST_BYTES + 1)), 413, f"unpacks to more than {MOST_BYTES} bytes (max_request_size)"),
    ):
        reply = server.http.post("/invocations", content=content, headers=GZIP)
        assert (reply.status_code, cause in reply.json()["message"]) == (status, True)
    assert server.http.post("/invocations", content=gzip.compress(b" " * MOST_BYTES), headers=GZIP).status_code == 200


def test_other_encodings_get_415_in_the_shape_of_each_route(server):
    routes = [
        route for route in route_table() if route.body and "POST" in route.methods and "version" not in route.path
    ]
    routes = [route for route in routes if route.path not in ("/v1/files", "/v1/batches")]  # which are off here
    assert {route.dialect.name for route in routes} >= {"DJL", "OpenAI", "TGI", "TEI"}
    for route in routes:
        path = route.path_format.format_map(dict.fromkeys(route.param_convertors, "echo"))
        reply = server.http.post(path, content=b"{}", headers={"Content-Encoding": "br"})
        assert (path, reply.status_code, reply.headers["accept-encoding"]) == (path, 415, "gzip")
        shape = {"OpenAI": {"error"}, "TGI": {"error", "error_type"}, "TEI": {"error", "error_type"}}
        shape |= {"Anthropic": {"type", "error"}, "Ollama": {"error"}, "Cohere": {"message", "detail"}}
        shape |= {"KServe": {"error"}}
        assert set(reply.json()) == shape.get(route.dialect.name, {"code", "type", "message"})


def test_what_curl_calls_a_form(server):
    def content(body):
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        return server.http.post("/invocations", content=body, headers=headers).json()["content"]

    assert content(b"RIFF$\0\0\0WAVE=&=") == [["data", "RIFF$\0\0\0WAVE=&="]]
    for lead in ("", "x", "xx"):  # a long value is decoded in strides, which must not cut an escape
        assert content(f"a={lead}{'%41' * 50_000}&&b") == [["a", lead + "A" * 50_000], ["b", ""]]


def test_a_client_that_owes_bytes_is_closed(impatient):
    def silent(wire):
        assert wire.file.read() == b""

    def half_a_head(wire):
        wire.send(PING + b"GET /pi")
        assert wire.reply()[0] == 200
        status, body = wire.reply()
        assert (status, b"client_timeout" in body, wire.file.read()) == (408, True, b"")

    def dripping_a_head(wire):
        wire.send(b"GET /ping HTTP/1.1\r\nX: ")
        wire.drip_until_closed(b"x")

    def dripping_a_refused_body(wire):
        wire.send(post(bytes(2000))[0])
        assert wire.reply()[0] == 413
        wire.drip_until_closed(b"x")

    def idle_after_a_refused_body(wire):
        wire.send(post(bytes(2000))[0])
        assert wire.reply()[0] == 413
        wire.send(bytes(2000))
        assert wire.file.read() == b""

    def dripping_empty_lines(wire):
        wire.send(PING)
        assert wire.reply()[0] == 200
        wire.drip_until_closed(b"\r\n")

    def run(client):
        with Wire(impatient) as wire:
            client(wire)

    in_parallel(
        run,
        [
            silent,
            half_a_head,
            dripping_a_head,
            dripping_a_refused_body,
            idle_after_a_refused_body,
            dripping_empty_lines,
        ],
    )


def test_neither_a_long_answer_nor_a_short_rest_ends_a_connection(impatient):
    with Wire(impatient) as wire:
        wire.send(PING)
        assert wire.reply()[0] == 200
        time.sleep(0.7)
        wire.send(script({"sleep": 2}, "a") + PING[:5])
        assert wire.reply() == (200, b"a")
        assert wire.reply()[0] == 408


def test_a_stalled_tls_handshake_is_closed():
    settings = {"load_models": "NONE", "client_timeout": 1, "inference_address": "https://127.0.0.1"}
    with Server(settings=settings) as server, Wire(server) as silent, Wire(server) as stalled, Wire(server) as idle:
        stalled.send(b"\x16\x03\x01")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with context.wrap_socket(idle.socket.dup()) as secure:
            assert (silent.file.read(), stalled.file.read(), secure.recv(1)) == (b"", b"", b"")
        for headers in ({"Connection": "close"}, {}):
            assert server.http.post("/nowhere", content=bytes(2**22), headers=headers).status_code == 404
        assert "Traceback" not in server.log
