"""The worker's end of the socket."""

import threading
from collections import deque
from collections.abc import Callable

import zmq

from protocol.wire import messages
from protocol.wire.messages import Abandon, Call, Message

_CURVE_OPTIONS = zmq.CURVE_SERVERKEY, zmq.CURVE_PUBLICKEY, zmq.CURVE_SECRETKEY


class FrontendLink:
    def __init__(self, endpoint: str, curve_keys: str = "") -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        if curve_keys:
            for option, key in zip(_CURVE_OPTIONS, curve_keys.split(), strict=True):
                self._socket.setsockopt_string(option, key)
            self._socket.setsockopt(zmq.IPV6, "[" in endpoint)
            self._socket.setsockopt(zmq.RECONNECT_IVL, -1)  # messages would be lost, so a new worker is needed
        self._socket.connect(endpoint)
        self._lock = threading.Lock()  # progress may come from any thread
        self._read_ahead: deque[Message] = deque()
        self.repeat: Callable[[Call], None] | None = None  # to other ranks

    def send(self, message: Message) -> None:
        frame = messages.encode(message)
        with self._lock:
            self._socket.send(frame)

    def receive(self) -> Message:
        if self._read_ahead:
            return self._read_ahead.popleft()
        with self._lock:
            return self._read()

    def receive_waiting(self) -> list[Message]:
        """The messages that have arrived, with no wait."""
        arrived = []
        with self._lock:
            while self._socket.poll(0):
                arrived.append(self._read())
        # Ranks keep in step only if each finishes every call.
        return [each for each in arrived if not (self.repeat and isinstance(each, Abandon))]

    def fileno(self) -> int:
        return self._socket.fileno()

    def is_abandoned(self, call_id: int) -> bool:
        self._read_ahead += self.receive_waiting()
        return Abandon(id=call_id) in self._read_ahead

    def _read(self) -> Message:
        message = messages.decode(self._socket.recv(copy=False).buffer)
        if self.repeat and isinstance(message, Call):
            self.repeat(message)
        return message
