"""Serve a handler that takes one whole request in each call."""

from frontend.failures import Failure, ItemFailed
from frontend.job import Job
from frontend.job_queue import JobQueue
from frontend.worker import Worker, error_text


class PlainCalls:
    def __init__(self) -> None:
        self._job: Job | None = None

    @property
    def free_slots(self) -> int:
        return 0 if self._job else 1

    async def run(self, queue: JobQueue, worker: Worker, timeout: float) -> None:
        while True:
            await queue.wait()
            (self._job,) = queue.take(1)
            await _relay(self._job, worker, timeout)
            self._job = None

    def fail(self, failure: Failure) -> None:
        if self._job:
            self._job.end(failure)
        self._job = None


async def _relay(job: Job, worker: Worker, timeout: float) -> None:
    with worker.start_call(job.properties, job.content) as call:
        reply = await call.next_reply(timeout)
        job.status, job.headers, job.on_end = reply.code, reply.properties, call.abandon
        job.write(reply.body)
        while not reply.last:
            reply = await call.next_reply(timeout)
            if reply.code >= 300:
                job.end(ItemFailed(error_text(reply), reply.code))
            job.write(reply.body)
        job.on_end = None
        job.end()
