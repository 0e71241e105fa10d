"""The far end of a `ProcessMember`. It ends when the frontend's side of the socket closes."""

import contextlib
import pickle
import socket
import sys


def main() -> None:
    connection = socket.socket(fileno=sys.stdin.fileno())
    with connection.makefile("rb") as calls, contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        tokenizers = pickle.load(calls)
        while True:
            work, adapter = pickle.load(calls)
            try:
                outcome = work(tokenizers.of(adapter))
            except Exception as error:
                outcome = error
            connection.sendall(pickle.dumps(outcome))


if __name__ == "__main__":
    main()
