"""A request between admission and its last byte."""

import itertools
import secrets
import time
from collections.abc import Callable, Hashable

from frontend.config.model import MAX_UNREAD_BYTES, PAUSE_AT_UNREAD_BYTES
from frontend.failures import Failure, ServiceUnavailable
from frontend.jobs.blame import FailureRecord
from frontend.jobs.wakeup import Wakeup
from protocol.wire.journal import Journal
from protocol.wire.messages import Content

BACKGROUND = "background"  # the lane of jobs that give way to all others

_BOOKKEEPING_BYTES = 2**11
_TRANSCRIPT_BYTES = 2**19
_NUMBERS = itertools.count(1)


class Job:
    """The batch writes and the HTTP response reads. A job ends exactly once, and ignores whatever comes after."""

    def __init__(
        self, properties: dict[str, str], content: Content, is_typed: bool = False, changed: Wakeup | None = None
    ) -> None:
        """Jobs that feed one response share their `changed`."""
        self.number = next(_NUMBERS)
        self.properties = properties
        self.content = content
        self.is_typed = is_typed
        self.seed = secrets.randbits(31)
        self.changed = changed or Wakeup()
        self.size = _BOOKKEEPING_BYTES + sum(len(value) for _, value in content)  # about the memory that it holds
        self.lane = ""  # jobs of one API key share one, and lanes take turns
        self.adapter: str | None = None
        self.input_tokens = 0  # if they are known
        self.cached_tokens = 0  # of those, the ones that the prefix cache had
        self.prefixes: list[int] = []  # see `batching/affinity.py`
        self.waits_indefinitely = False  # it may wait in the queue for as long as a worker is up
        self.is_repeatable = is_typed  # by an encoder, after a failure. Users' code may have side effects.
        self.journal = Journal()
        self.record = FailureRecord()
        self.unread_limit = MAX_UNREAD_BYTES
        # Whoever holds the job sets these two.
        self.on_end: Callable[[], None] | None = None
        self.on_catch_up: Callable[[], None] | None = None
        self.observer: Callable[[Job], None] | None = None  # called at the end, for metrics and the log

        self.created_at = time.monotonic()
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.tokens = 0
        self.finish_reason = ""

        self.status = 200
        self.headers: dict[str, str] = {}
        self.entries: Content = []  # of a plain call's reply, which a workflow passes on whole
        self.transcript: list[bytes] | None = None  # the first chunks, if a trace wants them
        self._transcript_room = _TRANSCRIPT_BYTES
        self.failure: Failure | None = None
        self.has_ended = False
        self._unread: list[bytes] = []
        self._unread_bytes = 0

    @property
    def request(self) -> Hashable:
        """The same for all the jobs of one request."""
        return self.changed

    @property
    def is_backed_up(self) -> bool:
        return self._unread_bytes > PAUSE_AT_UNREAD_BYTES

    def write(self, chunk: bytes) -> None:
        if self.has_ended or not chunk:
            return
        if self._unread_bytes > self.unread_limit:
            self.take()
            problem = f"The client fell more than {self.unread_limit} bytes behind the reply (max_unread_size)"
            self.end(ServiceUnavailable(problem))
            return
        if self.transcript is not None and self._transcript_room > 0:
            self.transcript.append(chunk)
            self._transcript_room -= len(chunk)
        self._unread.append(chunk)
        self._unread_bytes += len(chunk)
        self.changed.set()

    def count_tokens(self, count: int) -> None:
        if count > 0:
            self.first_token_at = self.first_token_at or time.monotonic()
            self.tokens += count

    def take(self) -> list[bytes]:
        if self.on_catch_up and self.is_backed_up:
            self.on_catch_up()
        chunks, self._unread, self._unread_bytes = self._unread, [], 0
        return chunks

    def end(self, failure: Failure | None = None) -> None:
        """Ending a job that a worker still computes cancels it."""
        if not self.has_ended:
            self.has_ended, self.failure = True, failure
            self.content, self.journal = [], Journal()
            self.changed.set()
            if self.on_end:
                self.on_end()
            if self.observer:
                self.observer(self)
