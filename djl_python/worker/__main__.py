"""`python -m djl_python.worker ENDPOINT`, as the frontend starts it."""

import os
import sys
import threading

from djl_python.worker.link import Link
from djl_python.worker.serving import serve
from protocol.logs import configure_logging


def _exit_with_frontend(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def main() -> None:
    configure_logging()
    # The frontend holds our standard input open, so it closes however the frontend ends. Handlers get an empty one.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_exit_with_frontend, args=(lifeline,), name="lifeline", daemon=True).start()
    serve(Link(sys.argv[1]))


if __name__ == "__main__":
    main()
