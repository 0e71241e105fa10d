"""Join a running cluster as a job. All that we start there ends with this process."""

import logging
import socket
from urllib.parse import urlsplit

import ray

from frontend.config.server import Cluster
from protocol.errors import LoadError

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 10


def join(address: str) -> Cluster:
    try:
        if address != "auto":
            _knock(address)
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise LoadError(f"Cannot join the Ray cluster at {address!r}: {' '.join(str(error).split())}") from None
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    logger.info("Joined the Ray cluster at %s; nodes: %d", address, len(nodes))
    cpus = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
    return Cluster(cpus, int(max(node.get("GPU", 0) for node in nodes)))


def _knock(address: str) -> None:
    """Ray itself would keep trying for many minutes, and takes `local` as an order to start a cluster."""
    place = urlsplit(f"//{address}")
    if "://" in address or not place.hostname or not place.port:
        raise ValueError("the address must be auto, or HOST:PORT of the head node")
    socket.create_connection((place.hostname, place.port), _SECONDS_TO_CONNECT).close()
