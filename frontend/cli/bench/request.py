"""Send one request, and note when each of its tokens came."""

import json
import time
from array import array
from dataclasses import dataclass, field

import aiohttp

from frontend.cli.bench.apis import WIRES, Reading
from frontend.cli.bench.plan import BenchPlan
from frontend.cli.bench.workload import BenchRequest
from protocol.errors import shorten
from protocol.remote import split_events


class Fault(Exception):
    def __init__(self, kind: str, message: str) -> None:
        """`kind` is an HTTP status, or a word where the status does not tell."""
        self.kind, self.message = kind, shorten(" ".join(message.split()), 200)


@dataclass
class RequestResult:
    sent_at: float
    ended_at: float = 0
    token_times: "array[float]" = field(default_factory=lambda: array("d"))  # from `sent_at`
    input_tokens: int | None = None  # as the server counts them
    output_tokens: int | None = None
    is_whole: bool = False
    fault: Fault | None = None
    failed_texts: list[str] = field(default_factory=list)

    def add(self, reading: Reading, now: float) -> None:
        if reading.has_token:
            self.token_times.append(now - self.sent_at)
        self.is_whole |= reading.is_last
        if reading.input_tokens is not None:
            self.input_tokens = int(reading.input_tokens)
        if reading.output_tokens is not None:
            self.output_tokens = int(reading.output_tokens)


async def send(session: aiohttp.ClientSession, plan: BenchPlan, task: BenchRequest) -> RequestResult:
    path, body = WIRES[plan.api].ask(plan, task)
    payload = aiohttp.JsonPayload(body)
    outcome = RequestResult(time.perf_counter())
    try:
        async with session.post(plan.url + path, data=payload, allow_redirects=False) as reply:
            await _read(reply, plan, outcome)
    except Fault as fault:
        outcome.fault = fault.with_traceback(None)
    except TimeoutError:
        outcome.fault = Fault("timeout", f"The request took more than {plan.timeout:g} s")
    except aiohttp.ClientError as error:
        outcome.fault = Fault("connection", str(error) or type(error).__name__)
    outcome.ended_at = time.perf_counter()
    outcome.failed_texts = task.texts if outcome.fault else []
    return outcome


async def _read(reply: aiohttp.ClientResponse, plan: BenchPlan, outcome: RequestResult) -> None:
    if reply.status != 200:
        raise Fault(str(reply.status), await reply.text(errors="replace"))
    if plan.stream:
        rest = b""
        async for piece in reply.content.iter_any():
            now = time.perf_counter()
            events, rest = split_events(rest + piece)
            for data in events:
                if data != b"[DONE]":
                    _note(data, reply, plan, outcome, now)
    else:
        _note(await reply.read(), reply, plan, outcome, 0)
        del outcome.token_times[:]
    if not outcome.is_whole:
        raise Fault("reply", "The reply ended before its last token")


def _note(data: bytes, reply: aiohttp.ClientResponse, plan: BenchPlan, outcome: RequestResult, now: float) -> None:
    try:
        fields = json.loads(data)
        if isinstance(fields, dict) and fields.get("error"):
            raise Fault("stream" if plan.stream else "reply", data.decode())
        outcome.add(WIRES[plan.api].read(fields, reply.headers), now)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Fault("reply", f"Not a reply of the {plan.api} API: {data[:200].decode(errors='replace')}") from None
