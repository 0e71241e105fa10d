"""A link over TCP that is encrypted with CURVE, and admits one worker's key."""

import zmq
from zmq.auth.asyncio import AsyncioAuthenticator

from frontend.failures import WorkerKilled, WorkerLost
from frontend.workers.link import WorkerLink

# ZeroMQ's own thread answers these, so only a lost machine or network misses them.
_HEARTBEAT_MS, _SILENCE_MS = 1000, 10_000
_SECONDS_FOR_EXIT_STATUS = 0.2  # which says more than a closed connection does


class SecureLink(WorkerLink):
    def __init__(self, host: str, worker_key: bytes) -> None:
        self._worker_key, self._was_connected = worker_key, False
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()  # a context has one authenticator
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=self)
        socket = self._context.socket(zmq.DEALER)
        self.public_key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server, socket.ipv6 = True, ":" in host
        socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
        try:
            super().__init__(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*", socket)
        except zmq.ZMQError:
            self._end_context()
            raise

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator asks whether a peer may connect."""
        return key == self._worker_key

    def close(self, cause: WorkerLost) -> None:
        if not self.lost.done():
            super().close(cause)
            self._end_context()

    def _drain(self) -> None:
        """Ray takes many seconds to declare a node dead. A socket that has lost its peer can no longer send."""
        super()._drain()
        if self.lost.done():
            return
        events = int(self._socket.getsockopt(zmq.EVENTS))
        if events & zmq.POLLIN:  # that question can swallow an edge too
            self._loop.call_soon(self._drain)
        elif self._was_connected and not events & zmq.POLLOUT:
            self._loop.call_later(
                _SECONDS_FOR_EXIT_STATUS, self.close, WorkerKilled("The worker's connection was lost")
            )
        self._was_connected |= bool(events & zmq.POLLOUT)

    def _end_context(self) -> None:
        self._authenticator.stop()
        self._context.destroy(linger=0)
