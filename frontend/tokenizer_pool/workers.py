"""Where the pool's work runs. A worker does one call at a time, and after it is lost the next call gets a fresh one."""

import contextlib
import pickle
import socket
import subprocess
import sys
from typing import Protocol

from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer, Result, TokenizerSet, Work


class TokenizerLost(Exception):
    """The worker died or hung. Any other error is the work's own."""


class TokenizerWorker(Protocol):
    def call(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result: ...

    def close(self) -> None:
        """From any thread, also during a call."""


class ThreadTokenizer:
    """Works on the thread that calls it, which nothing can interrupt. So it has no timeout."""

    def __init__(self, tokenizers: TokenizerSet) -> None:
        self._tokenizers = tokenizers

    def call(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result:
        try:
            return work(self._tokenizers.of(adapter))
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as panic:  # how Rust's panics arrive
            raise TokenizerLost(f"its thread panicked: {panic}") from panic

    def close(self) -> None:
        pass


class ProcessTokenizer:
    """Exchanges pickles with `main`, over a socket that no other process has."""

    def __init__(self, tokenizers: TokenizerSet, timeout: float) -> None:
        self._tokenizers, self._timeout = tokenizers, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def call(self, work: Work[Result], adapter: AdapterTokenizer | None) -> Result:
        message = pickle.dumps((work, adapter))
        try:
            if not self._process:
                self._start()
            self._socket.sendall(message)
            with self._socket.makefile("rb") as replies:
                outcome: Result | Exception = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise TokenizerLost(self._reap(error)) from error
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._is_closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def _start(self) -> None:
        if self._is_closed:
            raise OSError("the pool is closed")
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(self._timeout)
        command = sys.executable, "-P", "-m", __name__
        with theirs:  # in a session of its own, it does not see the terminal's Ctrl-C
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        self._socket.sendall(pickle.dumps(self._tokenizers))

    def _reap(self, error: Exception) -> str:
        """Returns the cause."""
        process, self._process = self._process, None
        if not process:
            return f"its process cannot start: {error}"
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is ending gets to give its own status
            process.wait(0 if isinstance(error, TimeoutError) else 1)
        process.kill()
        status = process.wait()
        if isinstance(error, TimeoutError):
            return f"its process gave no answer in {self._timeout:g} s (option.predict_timeout)"
        return f"its process ended with status {status}"


def main() -> None:
    """The far end of a `ProcessTokenizer`. It ends when the frontend's side of the socket closes."""
    connection = socket.socket(fileno=sys.stdin.fileno())
    with connection.makefile("rb") as calls, contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        tokenizers = pickle.load(calls)
        while True:
            connection.sendall(pickle.dumps(tokenizers.outcome_of(*pickle.load(calls))))


if __name__ == "__main__":
    main()
