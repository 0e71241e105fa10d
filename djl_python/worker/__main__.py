"""`python -m djl_python.worker ENDPOINT`, as the frontend starts it."""

import os
import sys

from djl_python.worker.lifeline import die_with_frontend
from djl_python.worker.link import Link
from djl_python.worker.serving import serve
from protocol.logs import configure_logging
from protocol.messages import CURVE_VARIABLE


def main() -> None:
    die_with_frontend()
    configure_logging()
    serve(Link(sys.argv[1], os.environ.pop(CURVE_VARIABLE, "")))


if __name__ == "__main__":
    main()
