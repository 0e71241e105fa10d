"""Send one request, and watch a stream, `/ping`, a newcomer and the server's memory meanwhile."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from benchmarks.pauses import arrivals, longest_gap
from tests.support import wait_until

MOST_GAP, MOST_PING = 0.5, 0.25


class Outcome(NamedTuple):
    status: str
    gap: float
    ping: float
    newcomer: float  # the longest wait of a short request for its one token
    megabytes: int  # by which the frontend and the worker grew, at most

    @property
    def harm(self):
        """Above 1, a promise is broken."""
        return max(self.gap / MOST_GAP, self.ping / MOST_PING)

    def __str__(self):
        times = f"gap {self.gap:.2f} s, ping {self.ping:.2f} s, newcomer {self.newcomer:.2f} s"
        return f"{self.status:>7}, {times}, {self.megabytes:+} MB"


def send(server, path, body, seconds):
    """On a bare socket, since a client library would copy the body and hold up this process's own clock."""
    deadline, status, buffer = time.monotonic() + seconds, "left", bytearray(2**20)
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        with contextlib.suppress(ConnectionError):  # it may be refused before it is all sent
            connection.sendall(head.encode())
            connection.sendall(body)
        with contextlib.suppress(TimeoutError, ConnectionError):
            while (left := deadline - time.monotonic()) > 0:
                connection.settimeout(left)
                if not connection.recv_into(buffer):
                    break
                status = buffer[9:12].decode() if status == "left" else status
    time.sleep(0.5)  # cleaning up after it counts too
    return status


def run_trial(server, path, body, seconds):
    processes = [psutil.Process(server.process.pid), *server.workers]

    def memory():
        return sum(process.memory_info().rss for process in processes)

    def timed(call):
        start = time.perf_counter()
        call().raise_for_status()
        return time.perf_counter() - start

    def most(measure, pause):
        """Until the request is over."""
        values = []
        while not (values and sending.done()):
            time.sleep(pause)
            values.append(measure())
        return max(values)

    def newcomer():
        return server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})

    before = memory()
    with contextlib.closing(arrivals(server)) as tokens, ThreadPoolExecutor(4) as pool:
        times = [next(tokens)]
        sending = pool.submit(send, server, path, body, seconds)
        ping = pool.submit(most, lambda: timed(lambda: server.http.get("/ping")), 0.02)
        wait, peak = pool.submit(most, lambda: timed(newcomer), 0.5), pool.submit(most, memory, 0.1)
        while not sending.done():
            times.append(next(tokens))
    wait_until(server.is_at_rest)
    return Outcome(sending.result(), longest_gap(times), ping.result(), wait.result(), (peak.result() - before) >> 20)
