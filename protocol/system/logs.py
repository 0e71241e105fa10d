"""One log format for both processes, which share a terminal."""

import logging
import os


def configure_logging(handler: logging.Handler | None = None) -> None:
    logging.basicConfig(
        level=os.environ.get("ROLLSERVE_LOG_LEVEL", "INFO").upper(),
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
        handlers=[handler or logging.StreamHandler()],
    )
    # At INFO these log every request to the Hub.
    for library in ("httpx", "httpx2"):
        logging.getLogger(library).setLevel(logging.WARNING)
