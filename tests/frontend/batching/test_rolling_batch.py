"""The rolling batch's state machine, against workers that know only positions."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.batching.batcher import Dispatcher
from frontend.batching.rolling_batch import RollingBatcher
from frontend.config.model import PAUSE_AT_UNREAD_BYTES, ModelSettings
from frontend.failures import BatchFailed, ItemFailed, WorkerLost
from frontend.jobs.blame import FailureRecord
from frontend.jobs.job import Job
from frontend.metrics.prometheus import Metrics, ModelMetrics
from protocol.config.settings import Options
from protocol.wire import batch
from protocol.wire.journal import decode_journals
from protocol.wire.messages import CAN_CANCEL, CAN_PAUSE, CAN_RESUME, Ready, Reply

CAPACITY = 3
POISON = 0
WIDTH = PAUSE_AT_UNREAD_BYTES // 2  # of a step's data, so that a reader soon falls behind
CAPABILITIES = [], [CAN_CANCEL], [CAN_CANCEL, CAN_PAUSE], [CAN_CANCEL, CAN_PAUSE, CAN_RESUME]


class Worker:
    """Answers a body with its bytes, one in each step. A POISON byte breaks the step."""

    def __init__(self, capabilities, mishaps):
        self.ready = Ready(id=0, capabilities=capabilities)
        self.mishaps = mishaps
        self.active = []
        self.poisonings = 0

    async def call(self, properties, content, timeout):
        await asyncio.sleep(0)
        if properties.get(batch.RESET):
            self.active = []
        bodies = [value for key, value in content if key.endswith(".data")]
        assert len(bodies) == int(properties[batch.BATCH_SIZE]) > 0
        assert [bool(body) for body in bodies] == [index >= len(self.active) for index in range(len(bodies))]
        self.active += bodies[len(self.active) :]
        for index, journal in decode_journals(dict(content).get(batch.JOURNALS)).items():
            assert self.active[index].startswith(journal.events)
            self.active[index] = self.active[index][len(journal.events) :]
        cancelled, paused = (batch.split_positions(properties.get(key)) for key in (batch.CANCELLED, batch.PAUSED))
        assert len(self.active) - len(paused) <= CAPACITY
        assert CAN_PAUSE in self.ready.capabilities or not paused

        said = [b"" if index in cancelled | paused else left[:1] for index, left in enumerate(self.active)]
        if bytes([POISON]) in said:
            self.poisonings += 1
            return Reply(id=1, code=424)
        if self.mishaps:
            self.mishaps.pop()
            raise WorkerLost("killed")
        rest = [b"" if index in cancelled else left[len(said[index]) :] for index, left in enumerate(self.active)]
        items = [{"data": new * WIDTH, "events": new, "last": not left} for new, left in zip(said, rest, strict=True)]
        self.active = list(filter(None, rest))
        return Reply(id=1, content=[("", batch.encode_map(item)) for item in items])


async def supervise(batcher, worker):
    while True:
        try:
            await batcher.run(worker)
        except WorkerLost as lost:
            batcher.interrupt(lost)


class Client:
    def __init__(self, body):
        self.body, self.received, self.endings, self.has_left = body, b"", 0, False
        self.job = Job({}, [("data", body)])
        self.job.observer = lambda _: setattr(self, "endings", self.endings + 1)

    def read(self):
        self.received += b"".join(chunk[:1] for chunk in self.job.take())


async def simulate(chance, capabilities, worker_count, kills):
    dispatcher = Dispatcher(Options(), ModelMetrics(Metrics(), "model", ModelSettings()))
    mishaps, clients = [], []
    workers = [Worker(capabilities, mishaps) for _ in range(worker_count)]
    dispatcher.accepting = batchers = [RollingBatcher(CAPACITY, dispatcher) for _ in workers]
    tasks = [asyncio.create_task(supervise(*pair)) for pair in zip(batchers, workers, strict=True)]
    kill_times = chance.sample(range(120), kills)

    for tick in range(3000):
        is_stormy = tick < 120
        if is_stormy and chance.random() < 0.15:
            body = bytes(chance.randrange(1, 256) for _ in range(chance.randrange(1, 25)))
            clients.append(client := Client(body + bytes([POISON]) * (chance.random() < 0.1)))
            dispatcher.put(client.job)
        mishaps += [tick] * (tick in kill_times)
        for client in clients:
            if not is_stormy or chance.random() < 0.2:
                client.read()
            if is_stormy and chance.random() < 0.005 and not client.job.has_ended:
                client.has_left = True
                client.job.end()
        await asyncio.sleep(0)
        assert all(0 <= batcher.free_slots <= CAPACITY for batcher in batchers)
        if not (is_stormy or dispatcher.waiting or any(batcher.load for batcher in batchers)):
            break
    for task in tasks:
        assert task.cancel(), task.exception()
    assert [(each.load, each.paused, dispatcher.waiting) for each in batchers] == [(0, 0, 0)] * worker_count
    return clients, sum(worker.poisonings for worker in workers)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from(CAPABILITIES), st.integers(1, 2), st.integers(0, 6))
def test_each_request_gets_its_own_output_and_ends_once(seed, capabilities, worker_count, kills):
    clients, poisonings = asyncio.run(simulate(random.Random(seed), capabilities, worker_count, kills))
    for client in clients:
        client.read()
        failure = client.job.failure
        assert client.endings == 1
        assert client.body.startswith(client.received)
        assert client.received == client.body or client.has_left or failure
        if failure and CAN_RESUME in capabilities:
            # To be wronged, a request must be hit in both of its trials.
            assert isinstance(failure, ItemFailed) and (POISON in client.body or kills >= 2)
        elif failure:
            assert isinstance(failure, BatchFailed | WorkerLost)
    assert poisonings <= 4 * sum(POISON in client.body for client in clients)


@pytest.mark.parametrize(
    ("period", "was_killed", "failures"), [(0, False, 4), (0, True, 6), (7, False, 4), (8, False, 5), (5000, False, 14)]
)
def test_how_many_failures_convict_a_request_that_fails_every_few_steps(period, was_killed, failures):
    record = FailureRecord()
    for _ in range(failures):
        assert not record.is_to_blame
        record.note_failure(was_killed)
        for _ in range(0 if record.is_to_blame else period):
            record.note_progress()
    assert record.is_to_blame
