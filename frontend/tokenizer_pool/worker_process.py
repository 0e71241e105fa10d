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
            connection.sendall(pickle.dumps(tokenizers.outcome_of(*pickle.load(calls))))


if __name__ == "__main__":
    main()
