"""Serve an encoder. Whatever waits when the worker comes free shares the next call, up to a budget of tokens."""

from frontend.batching.batcher import Dispatcher
from frontend.batching.plain_calls import PlainCalls
from frontend.failures import BatchFailed, Failure, ItemFailed
from frontend.jobs.job import Job
from frontend.workers.worker import Worker, error_text
from protocol.config.settings import MAX_POSITIONS
from protocol.wire import batch
from protocol.wire.encoding import TRUNCATED_HEADER
from protocol.wire.messages import TAKES_ENCODINGS


class EncoderCalls(PlainCalls):
    """Raw bodies, from DJL's routes, take their turns as plain calls."""

    typed_capability = TAKES_ENCODINGS

    def __init__(self, capacity: int, dispatcher: Dispatcher, delay: float, token_budget: int) -> None:
        super().__init__(capacity, dispatcher, delay)
        self._token_budget = token_budget

    async def take_next(self) -> list[Job]:
        taken = 0

        def fits(job: Job) -> bool:
            nonlocal taken
            taken += job.input_tokens
            return job.is_typed and (taken <= self._token_budget or taken == job.input_tokens)

        return self.dispatcher.queue.take(MAX_POSITIONS, fits) or await super().take_next()

    async def serve(self, worker: Worker) -> None:
        if not (self.jobs and self.jobs[0].is_typed):
            await super().serve(worker)
            counts = (job.headers.get(TRUNCATED_HEADER, "") for job in self.jobs)
            self.dispatcher.metrics.note_truncated(sum(int(count) for count in counts if count.isdecimal()))
            return
        self.dispatcher.metrics.set("DynamicBatchSize", len(self.jobs))
        properties = {batch.TYPED: batch.join_positions(list(range(len(self.jobs))))}
        reply = await worker.call(properties, [job.content[0] for job in self.jobs], self.dispatcher.hang_timeout)
        if reply.code != 200 or len(reply.content) != len(self.jobs):
            self.interrupt(BatchFailed(error_text(reply)))
            return
        for job, (key, value) in zip(self.jobs, reply.content, strict=True):
            job.write(value if key == "data" else b"")
            job.end(None if key == "data" else ItemFailed(value.decode(errors="replace")))

    def interrupt(self, failure: Failure) -> None:
        """Encoding has no side effects, so it can be done again."""
        again = [job for job in self.jobs if job.is_repeatable and not job.has_ended]
        self.jobs = [job for job in self.jobs if not job.is_repeatable]
        self.fail(failure)
        self.dispatcher.put_back(again, again, failure)
