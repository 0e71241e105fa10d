"""Who sent a request, what they may ask for, and what it has cost."""

import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from frontend.config.keys import KeyEntry
from frontend.failures import ClientLeft, Forbidden, RateLimited
from frontend.jobs.job import BACKGROUND, Job
from protocol.chat.answer import AnswerReader
from protocol.chat.conversation import Conversation


class Caller:
    """One API key. Its tokens come from a bucket that holds a minute's worth, and that a request may overdraw."""

    def __init__(self, entry: KeyEntry, tenant: str) -> None:
        self.entry, self.tenant = entry, tenant
        self.open: set[RequestRecord] = set()
        self._spent, self._spent_at = 0.0, time.monotonic()

    def check_limits(self, is_background: bool) -> None:
        """A batch's requests take no place from live ones."""
        name, most, rate = self.entry.name, self.entry.max_concurrent, self.entry.tokens_per_minute
        if most and (count := sum(is_background or not each.is_background for each in self.open)) >= most:
            raise RateLimited(f"The key {name} has {count} requests open; its limit is {most}", 1)
        if rate and (excess := self.spend(0) + sum(each.tokens for each in self.open) - rate) >= 0:
            problem = f"The key {name} has used its {rate} tokens a minute"
            raise RateLimited(problem, math.floor(60 * excess / rate) + 1)

    def spend(self, tokens: int) -> float:
        """Returns how many are out of the bucket."""
        rate, now = self.entry.tokens_per_minute, time.monotonic()
        self._spent = max(0, self._spent - rate * (now - self._spent_at) / 60) + tokens if rate else 0
        self._spent_at = now
        return self._spent


@dataclass(eq=False)
class RequestRecord:
    """It closes when the response and all its jobs have ended, which in the background is after the client has gone."""

    id: str
    method: str
    path: str
    on_close: Callable[["RequestRecord"], None]
    caller: Caller | None = None
    is_background: bool = False
    status: int = 0
    model: str | None = None
    jobs: list[Job] = field(default_factory=list)
    body: bytes | None = None  # only if the operator asks for it
    began_at: float = field(default_factory=time.monotonic)
    _holds: int = 1

    # The rest is for its span.
    settings: dict[str, Any] = field(default_factory=dict)  # of sampling
    trace_headers: dict[str, str] = field(default_factory=dict)
    server: tuple[str, int | None] | None = None
    response_id: str | None = None
    readers: Sequence[AnswerReader] = ()
    prompts: list[Conversation | str] = field(default_factory=list)
    keeps_text: bool = False

    def note_prompt(self, prompt: Conversation | str) -> None:
        if self.keeps_text:
            self.prompts.append(prompt)

    def count(self, name: str) -> int:
        return sum(getattr(job, name) for job in self.jobs)

    @property
    def tokens(self) -> int:
        return self.count("input_tokens") + self.count("tokens")

    @property
    def lane(self) -> str:
        return BACKGROUND if self.is_background else self.caller.tenant if self.caller else ""

    @property
    def queue_seconds(self) -> float | None:
        return min((job.started_at - job.created_at for job in self.jobs if job.started_at), default=None)

    @property
    def first_token_seconds(self) -> float | None:
        return min((job.first_token_at - self.began_at for job in self.jobs if job.first_token_at), default=None)

    @property
    def finish_reason(self) -> str | None:
        if any(job.failure and not isinstance(job.failure, ClientLeft) for job in self.jobs):
            return "error"
        if self.status == ClientLeft.status or any(job.failure for job in self.jobs):
            return "cancelled"
        return next((job.finish_reason for job in reversed(self.jobs) if job.finish_reason), None)

    def check_model(self, *names: str | None) -> None:
        if self.caller and not self.caller.entry.allows(*names):
            raise Forbidden(f"The key {self.caller.entry.name} may not use the model {names[0]}")

    def admit(self) -> None:
        """From here on it counts against its key's limits."""
        if self.caller and self not in self.caller.open:
            self.caller.check_limits(self.is_background)
            self.caller.open.add(self)

    def hold(self) -> None:
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if self._holds:
            return
        if self.caller and self in self.caller.open:
            self.caller.open.remove(self)
            self.caller.spend(self.tokens)
        self.on_close(self)
        # A worker's task may have inherited this record with its context.
        self.jobs, self.body, self.prompts, self.readers = [], None, [], ()


# That of the request being served. The tasks that it starts inherit it.
CURRENT_REQUEST: ContextVar[RequestRecord | None] = ContextVar("request", default=None)
