"""`python -m djl_python.worker ENDPOINT`, as the frontend starts it."""

import os
import sys

import psutil

from djl_python.worker.link import FrontendLink
from djl_python.worker.parent_watchdog import die_with_frontend
from djl_python.worker.serving import serve
from protocol.system.logs import configure_logging
from protocol.system.topology import pinned_cpus
from protocol.wire.messages import CURVE_VARIABLE


def main() -> None:
    if cpus := pinned_cpus():
        for thread in psutil.Process().threads():  # a library may have started some on import
            os.sched_setaffinity(thread.id, cpus)
    die_with_frontend()
    configure_logging()
    serve(FrontendLink(sys.argv[1], os.environ.pop(CURVE_VARIABLE, "")))


if __name__ == "__main__":
    main()
