"""Requests of many jobs beside others: in the queue, and in the slots of a rolling batch."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.batching.batcher import Dispatcher
from frontend.batching.job_queue import JobQueue, QueueTimeout
from frontend.batching.plain_calls import PlainCalls
from frontend.batching.rolling_batch import RollingBatcher
from frontend.config.model import ModelSettings
from frontend.failures import ServiceUnavailable, WaitedTooLong
from frontend.jobs.job import Job
from frontend.jobs.wakeup import Wakeup
from frontend.metrics.prometheus import Metrics, ModelMetrics
from protocol.config.settings import Options
from tests.frontend.batching.test_rolling_batch import CAPABILITIES, CAPACITY, Worker, supervise

LONG = QueueTimeout(600, "option")


def request(count, body=b"a"):
    changed = Wakeup()
    return [Job({}, [("data", body)], changed=changed) for _ in range(count)]


def queue_of(*requests, timeout=LONG):
    queue = JobQueue(lambda: None)
    for jobs in requests:
        for job in jobs:
            queue.put(job, timeout)
    return queue


def new_intake():
    return Dispatcher(Options(), ModelMetrics(Metrics(), "model", ModelSettings()))


def test_requests_take_turns_and_interrupted_jobs_go_first():
    async def run():
        a, b, (c,) = request(4), request(2), request(1)
        queue = queue_of(a, b, [c])
        assert (list(queue), len(queue), queue.requests) == ([a[0], b[0], c, a[1], b[1], a[2], a[3]], 7, 3)
        assert [queue.take(1)[0] for _ in range(4)] == [a[0], b[0], c, a[1]]
        for job in (a[1], a[0]):
            queue.put(job, LONG, in_front=True)
        a[2].end()
        assert queue.take(9) == [a[0], a[1], b[1], a[3]]
        assert (len(queue), queue.requests, queue.size) == (0, 0, 0)

    asyncio.run(run())


def test_a_drain_spares_all_of_a_request_that_has_begun():
    async def run():
        begun, waiting = request(3), request(2)
        queue = queue_of(begun, waiting)
        queue.take(1)
        queue.fail_all(ServiceUnavailable("draining"), spares_started=True)
        assert (list(queue), [job.has_ended for job in waiting]) == (begun[1:], [True, True])

    asyncio.run(run())


def test_a_turn_renews_the_patience_of_a_request(monkeypatch):
    async def run():
        served, starved, now = request(2), request(2), [0]
        monkeypatch.setattr("frontend.batching.job_queue.time", type("Clock", (), {"monotonic": lambda: now[0]}))
        queue = queue_of(served, starved, timeout=QueueTimeout(0.01, "option"))
        now[0] = 1
        queue.take(1)
        await starved[0].changed.wait()
        assert ([type(job.failure) for job in starved], list(queue)) == ([WaitedTooLong] * 2, served[1:])

    asyncio.run(run())


def test_a_plain_batcher_fails_a_typed_job():
    async def run():
        dispatcher, job = new_intake(), Job({}, [("data", b"")], is_typed=True)
        dispatcher.accepting = [PlainCalls(1, dispatcher, 0)]
        dispatcher.put(job)
        serving = asyncio.create_task(dispatcher.accepting[0].run(None))
        await job.changed.wait()
        serving.cancel()
        assert "does not take typed requests" in job.failure.message

    asyncio.run(run())


class Batches:
    def __init__(self, workers=1):
        self.dispatcher, self.mishaps, self.received = new_intake(), [], {}
        self.dispatcher.accepting = [RollingBatcher(CAPACITY, self.dispatcher) for _ in range(workers)]
        pairs = ((batcher, Worker(CAPABILITIES[-1], self.mishaps)) for batcher in self.dispatcher.accepting)
        self.tasks = [asyncio.create_task(supervise(*pair)) for pair in pairs]

    def submit(self, count, body):
        for job in (jobs := request(count, body)):
            self.received[job] = b""
            self.dispatcher.put(job)
        return jobs

    async def step(self):
        await asyncio.sleep(0)
        assert not any(task.done() for task in self.tasks)
        for job in self.received:
            self.received[job] += b"".join(chunk[:1] for chunk in job.take())

    async def finish(self, jobs):
        while not all(job.has_ended for job in jobs):
            await self.step()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_newcomer_gets_a_slot_from_a_request_that_has_them_all(workers):
    async def run():
        batches, long = Batches(workers), bytes(range(1, 40))
        large = batches.submit(10, long)
        while sum(map(bool, batches.received.values())) < workers * CAPACITY:  # alone, it leaves no slot unused
            await batches.step()
        await batches.finish(small := batches.submit(1, b"hello"))
        assert batches.received[small[0]] == b"hello"
        assert not any(job.has_ended for job in large)
        await batches.finish(large)
        assert [batches.received[job] for job in large] == [long] * 10

    asyncio.run(run())


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 2))
def test_shared_slots_change_no_output(seed, workers):
    async def run(chance):
        batches, bodies = Batches(workers), {}
        for tick in range(60):
            if chance.random() < 0.2:
                body = bytes(chance.randrange(1, 256) for _ in range(chance.randrange(1, 20)))
                bodies |= dict.fromkeys(batches.submit(chance.choice([1, 2, 7]), body), body)
            if bodies and chance.random() < 0.05 and not (job := chance.choice(list(bodies))).has_ended:
                job.end()
                del bodies[job]
            batches.mishaps += [tick] * (tick == seed % 90)
            await batches.step()
        await batches.finish(bodies)
        assert {job: batches.received[job] for job in bodies} == bodies

    asyncio.run(run(random.Random(seed)))
