"""What the server itself costs, against a bare uvicorn app in the same run.

    .venv/bin/python -m benchmarks.overhead

Both sides use uvloop and httptools, and the client is the same minimal one. Run it on an idle machine.
"""

import asyncio
import contextlib
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import uvloop

HERE = Path(__file__).parent
ROUNDS = 9
STREAMS, LINES = 256, 500
ECHOES = 2000


def request(target, body):
    return b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (target, len(body), body)


class Stream(asyncio.Protocol):
    def __init__(self):
        self.received, self.ended = bytearray(), asyncio.get_running_loop().create_future()

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n0\r\n\r\n"):
            self.ended.set_result(None)


async def read_streams(port, count, message):
    """What came over each connection, and the seconds that all of it took."""
    loop = asyncio.get_running_loop()
    connections = [await loop.create_connection(Stream, "127.0.0.1", port) for _ in range(count)]
    start = time.perf_counter()
    for transport, _ in connections:
        transport.write(message)
    await asyncio.wait_for(asyncio.gather(*(stream.ended for _, stream in connections)), 120)
    elapsed = time.perf_counter() - start
    for transport, _ in connections:
        transport.close()
    return [stream.received for _, stream in connections], elapsed


async def chunks_per_second(port):
    replies, elapsed = await read_streams(port, STREAMS, request(b"/invocations?stream=1", b"%d" % LINES))
    assert all(reply.count(b'{"token"') == LINES for reply in replies)
    # Counted as they came over the wire, so that joining lines into one chunk would earn nothing.
    return sum(reply.count(b"}}\n\r\n") for reply in replies) / elapsed


def median_echo_ms(port):
    body, times = b'{"inputs": "echo"}', []
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        for _ in range(ECHOES):
            start, received = time.perf_counter(), b""
            connection.sendall(request(b"/invocations", body))
            while not received.endswith(body):
                received += connection.recv(4096) or sys.exit(f"The server hung up after {received}")
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


@contextlib.contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, "-m", *command, "--port", str(port)],
        cwd=HERE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        yield port
    finally:
        process.terminate()
        process.wait()


def compare(measure, ours, bare):
    rounds = [(measure(ours), measure(bare)) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    rollserve = "frontend", "serve", "./idle_handler", "--set"
    rolling = "--set", "option.rolling_batch=auto", "--set", f"option.max_rolling_batch_size={STREAMS}"
    with serving("uvicorn", "bare_app:app", "--no-access-log", "--lifespan", "off") as bare_port:
        with serving(*rollserve, "option.handler=stream", *rolling) as port:
            ours, bare = compare(lambda port: uvloop.run(chunks_per_second(port)), port, bare_port)
        print(f"{STREAMS} streams: {ours:,.0f} chunks/s, bare {bare:,.0f}, ratio {ours / bare:.2f}")
        with serving(*rollserve, "option.handler=echo") as port:
            ours, bare = compare(median_echo_ms, port, bare_port)
        print(f"echo: {ours:.2f} ms, bare {bare:.2f} ms, added {ours - bare:.2f} ms")


if __name__ == "__main__":
    main()
