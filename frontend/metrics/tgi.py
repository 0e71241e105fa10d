"""The metrics that dashboards made for TGI read, in seconds. They sum over all models and routes."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Gauge, Histogram, Metric

from frontend.failures import ClientLeft, ItemFailed, Overloaded
from frontend.jobs.job import Job

_SECONDS = [1e-4 * 2**power for power in range(22)]
_TOKENS = [2**power for power in range(18)]


class TgiMetrics:
    def __init__(self, registry: CollectorRegistry, read_total: Callable[[str], float]) -> None:
        self._requests = Counter(dict.fromkeys(("count", "success"), 0))
        self._failures: Counter[str] = Counter()
        self._histograms = {
            name: Histogram(f"tgi_request_{name}", text, buckets=buckets, registry=registry)
            for name, text, buckets in (
                ("duration", "Time from admission to the end", _SECONDS),
                ("queue_duration", "Time in the queue", _SECONDS),
                ("inference_duration", "Time with a worker", _SECONDS),
                ("mean_time_per_token_duration", "That time for each token", _SECONDS),
                ("input_length", "Tokens in a typed request's prompt", _TOKENS),
                ("generated_tokens", "Tokens that a request generated", _TOKENS),
            )
        }
        for name, ours in (("tgi_queue_size", "QueueDepth"), ("tgi_batch_current_size", "RunningRequests")):
            Gauge(name, f"As {ours}", registry=registry).set_function(partial(read_total, ours))
        registry.register(self)

    def count_refusal(self, error_type: str) -> None:
        """For a request on TGI's routes. Other faults are counted with their jobs."""
        if error_type in ("validation", "overloaded"):
            self._requests["count"] += 1
            self._failures[error_type] += 1

    def observe_job(self, job: Job, now: float) -> None:
        if job.failure and (isinstance(job.failure, Overloaded) or job.failure.status == 400):
            return
        self._requests["count"] += 1
        if job.failure:
            is_dropped, is_generation = isinstance(job.failure, ClientLeft), isinstance(job.failure, ItemFailed)
            self._failures["dropped" if is_dropped else "generation" if is_generation else "incomplete"] += 1
            return
        self._requests["success"] += 1
        started = job.started_at or now
        values = {
            "duration": now - job.created_at,
            "queue_duration": started - job.created_at,
            "inference_duration": now - started,
        }
        if job.tokens:
            values |= {"mean_time_per_token_duration": (now - started) / job.tokens, "generated_tokens": job.tokens}
        if job.input_tokens:
            values["input_length"] = job.input_tokens
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        """TGI's counters lack the suffix `_total`, which the library adds to whatever is typed as one."""
        for name, count in self._requests.items():
            metric = Metric(f"tgi_request_{name}", "Requests", "unknown")
            metric.add_sample(metric.name, {}, count)
            yield metric
        metric = Metric("tgi_request_failure", "Requests that failed", "unknown")
        for kind, count in self._failures.items():
            metric.add_sample(metric.name, {"err": kind}, count)
        yield metric

    describe = collect
