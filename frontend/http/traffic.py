"""The requests that are inside the server, on all its listeners."""

import asyncio

from frontend.config.server import ServerSettings
from frontend.failures import SHUTTING_DOWN, Overloaded, ServiceUnavailable
from protocol.system.resources import memory_budget


class Traffic:
    def __init__(self, settings: ServerSettings) -> None:
        self.is_draining = False
        self.requests = 0
        self.body_bytes = 0
        self._body_budget = settings.max_total_request_size or max(memory_budget() // 8, settings.max_request_size)
        self._drained = asyncio.Event()

    def enter(self) -> None:
        if self.is_draining:
            raise ServiceUnavailable(SHUTTING_DOWN)
        self.requests += 1

    def hold(self, size: int) -> None:
        """Count bytes of a body until their request leaves."""
        if self.body_bytes + size > self._body_budget:
            raise Overloaded(
                f"The bodies of open requests would exceed {self._body_budget} bytes (max_total_request_size)"
            )
        self.body_bytes += size

    def leave(self, body_bytes: int) -> None:
        self.requests -= 1
        self.body_bytes -= body_bytes
        if self.is_draining and not self.requests:
            self._drained.set()

    async def drain(self) -> None:
        """Refuse new requests, and wait for the others."""
        self.is_draining = True
        if self.requests:
            await self._drained.wait()
