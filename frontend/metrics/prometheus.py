"""Prometheus metrics, under DJL's names and in its units: times are microseconds unless a name says otherwise."""

import logging
import math
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from frontend.config.model import ModelSettings
from frontend.failures import WaitedTooLong
from frontend.jobs.job import Job
from frontend.metrics.gateway import GatewayLoad, GatewayMetrics
from frontend.metrics.tgi import TgiMetrics
from protocol.wire import batch

logger = logging.getLogger(__name__)

MAX_HANDLER_SERIES = 1000
_SECONDS_BETWEEN_WARNINGS = 60

_MICROSECONDS = [factor * 10**power for power in range(2, 9) for factor in (1, 2.5, 5)]
_COUNTS = [2**power for power in range(15)]
# By name: what it measures, its unit in DJL's log lines, and its buckets.
_PER_REQUEST = {
    "RollingBatchSize": ("Requests in a step", "Count", _COUNTS),
    "TokenLatency": ("A request's time for each token", "Microseconds", _MICROSECONDS),
    "TokenThroughput": ("A request's tokens per second", "Count/Second", _COUNTS),
    "OutputTokens": ("Tokens that a request generated", "Count/Item", _COUNTS),
}
_HANDLER_METRIC = re.compile(
    r"\[METRICS\]\s*([\w.-]+?)(?:\.([A-Za-z/]+))?:(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)(?:\|#([^|]*))?"
)

_Watchers = dict["ModelMetrics", dict[str, Callable[[], float]]]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._started = time.monotonic()
        self._host = socket.gethostname()
        self._handler_gauges: dict[str, Gauge] = {}
        self._handler_series: set[tuple[str, ...]] = set()
        self.watchers: defaultdict[str, _Watchers] = defaultdict(dict)

        self._by_host = {
            name: Counter(name, text, ["Host"], registry=registry).labels(self._host)
            for name, text in (
                ("DJLServingStart", "Starts of the server"),
                ("Response_2XX", "Responses with a 2xx status"),
                ("Response_4XX", "Responses with a 4xx status"),
                ("Response_5XX", "Responses with a 5xx status"),
                ("WlmError", "Requests refused for overload, or for want of a worker"),
                ("StalledClients", "Connections dropped because the client stopped reading"),
                ("ServerError", "Requests that the server or a handler failed"),
            )
        }
        self.counters = {
            name: Counter(name, text, ["Model"], registry=registry)
            for name, text in (
                ("RollingBatchTimeout", "Requests that waited too long for a place"),
                ("ModelLoadingError", "Failed loads"),
                ("WorkerRestarts", "Workers that died or hung"),
                ("ResumedRequests", "Times that a request was taken up again after a failed step"),
                ("BlamedRequests", "Requests that were failed because they broke each step they ran in"),
                ("TruncatedInputs", "Inputs that were too long for an encoder, and were cut"),
                ("PrefixCacheQueriedTokens", "Tokens looked up in the prefix cache"),
                ("PrefixCacheHitTokens", "Tokens found in the prefix cache"),
                ("SpeculatedTokens", "Draft tokens proposed by prompt lookup"),
                ("AcceptedSpeculatedTokens", "Draft tokens that were accepted"),
            )
        }
        self.gauges = {
            name: Gauge(name, text, ["Host" if name == "StartupLatency" else "Model"], registry=registry)
            for name, text in (
                ("StartupLatency", "Time until the start-up models could serve"),
                ("DownloadModel", "Time to fetch the model's files and install its requirements"),
                ("LoadModel", "Time for the first workers to load"),
                ("RegisterWorkflow", "Time for both"),
                ("LoadAdapter", "Time to register the model's adapters at its load"),
                ("DynamicBatchSize", "Requests in the latest dynamic batch"),
                ("QueueDepth", "Requests that wait for a place"),
                ("RunningRequests", "Requests that workers hold"),
                (
                    "PausedRequests",
                    "Of those, the ones that wait for their reader, a slot or while a suspect runs alone",
                ),
                ("KVCacheUsage", "Share of the KV cache that running requests hold"),
                *((f"{name}_p{rank}", text) for name, (text, _, _) in _PER_REQUEST.items() for rank in (50, 90)),
            )
        }
        self.histograms = {
            name: Histogram(name, text, ["Model"], buckets=buckets, registry=registry)
            for name, text, buckets in (
                ("QueueTime", "Time in the queue", _MICROSECONDS),
                ("RequestLatency", "Time from admission to the end", _MICROSECONDS),
                ("TimeToFirstToken", "Time from admission to the first token", _MICROSECONDS),
                *((name, text, buckets) for name, (text, _, buckets) in _PER_REQUEST.items()),
            )
        }
        self.tgi = TgiMetrics(registry, lambda name: sum(_combined(sum, each, name) for each in self.watchers.values()))
        self.gateway = GatewayMetrics()
        registry.register(self.gateway)
        self.count("DJLServingStart")

    def count(self, name: str) -> None:
        if counter := self._by_host.get(name):
            counter.inc()

    def observe_startup(self, gpu_bytes: dict[int, int]) -> None:
        self.gauges["StartupLatency"].labels(self._host).set((time.monotonic() - self._started) * 1e6)
        for place, used in gpu_bytes.items():
            if (name := f"GPUMemory_{place}") not in self._handler_gauges:
                text = "Bytes of the GPU's memory in use when the start-up models had loaded"
                Gauge(name, text, ["Host"], registry=self.registry).labels(self._host).set(used)

    def observe_log_line(self, line: str) -> None:
        """Keep the latest value of each `[METRICS]Name.Unit:value|#Dimension:value` that a handler logs."""
        if not (match := _HANDLER_METRIC.search(line)):
            return
        name = _metric_name(match[1])
        pairs = (dimension.partition(":") for dimension in (match[4] or "").split(",") if dimension.strip())
        labels = dict(sorted((_metric_name(key.strip()), value.strip()) for key, _, value in pairs))
        series = name, *labels.values()
        if series not in self._handler_series and len(self._handler_series) >= MAX_HANDLER_SERIES:
            return
        self._handler_series.add(series)
        try:
            if name not in self._handler_gauges:
                gauge = Gauge(name, f"From a handler, in {match[2]}", list(labels), registry=self.registry)
                self._handler_gauges[name] = gauge
            gauge = self._handler_gauges[name]
            (gauge.labels(**labels) if labels else gauge).set(float(match[3]))
        except ValueError as error:
            logger.warning("The handler's metric %s is dropped: %s", name, error)

    def render(self, names: list[str]) -> bytes:
        """A name selects a whole metric, or one kind of its samples."""
        wanted = [name + suffix for name in names for suffix in ("", "_total", "_bucket", "_sum", "_count")]
        return generate_latest(self.registry.restricted_registry(wanted) if names else self.registry)


def _metric_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)|^$", "_", text)


def _combined(combine: Callable[[list[float]], float], watchers: _Watchers, name: str) -> float:
    return combine([readers[name]() for readers in watchers.values()])


class ModelMetrics:
    def __init__(self, metrics: Metrics, name: str, settings: ModelSettings) -> None:
        self.server = metrics
        self._label = settings.metric_dimension or name
        self._window = settings.metrics_aggregation if settings.log_request_metric else None
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._histograms = {name: histogram.labels(self._label) for name, histogram in metrics.histograms.items()}
        self._warns_after = 0.0
        for counter in ("RollingBatchTimeout", "WorkerRestarts", "ResumedRequests", "BlamedRequests"):
            self.count(counter, 0)

    def count(self, name: str, amount: float = 1) -> None:
        self.server.counters[name].labels(self._label).inc(amount)

    def set(self, name: str, value: float) -> None:
        self.server.gauges[name].labels(self._label).set(value)

    def watch(self, readers: dict[str, Callable[[], float]]) -> None:
        """Have gauges read at each scrape. Models with one label, such as a model's versions, are combined."""
        watchers = self.server.watchers[self._label]
        watchers[self] = readers
        for name in readers:
            combine = max if name == "KVCacheUsage" else sum
            self.server.gauges[name].labels(self._label).set_function(partial(_combined, combine, watchers, name))

    def show_to_gateways(self, name: str, read: Callable[[], GatewayLoad]) -> None:
        self.server.gateway.models[self] = name, read

    def close(self) -> None:
        """Drop the label's series with its last model, or a server that cycles through models would hoard them."""
        self.server.gateway.models.pop(self, None)
        watchers = self.server.watchers[self._label]
        if watchers.pop(self, None) is not None and not watchers:
            for metric in (
                *self.server.counters.values(),
                *self.server.gauges.values(),
                *self.server.histograms.values(),
            ):
                metric.remove(self._label)
        if not watchers:
            del self.server.watchers[self._label]

    def note_truncated(self, inputs: int) -> None:
        self.count("TruncatedInputs", inputs)
        if inputs and time.monotonic() >= self._warns_after:
            self._warns_after = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning(
                "%d of a request's inputs were too long for %r and were truncated. option.auto_truncate=false refuses "
                "them. This is logged once a minute at most, and the metric TruncatedInputs counts all.",
                inputs,
                self._label,
            )

    def observe_step(self, size: int, reply_properties: dict[str, str]) -> None:
        self._observe("RollingBatchSize", size)
        for name, key in (
            ("PrefixCacheQueriedTokens", batch.PREFIX_QUERIED),
            ("PrefixCacheHitTokens", batch.PREFIX_FOUND),
            ("SpeculatedTokens", batch.DRAFTED),
            ("AcceptedSpeculatedTokens", batch.ACCEPTED),
        ):
            if reply_properties.get(key, "").isdecimal():
                self.count(name, int(reply_properties[key]))

    def observe_job(self, job: Job) -> None:
        now = time.monotonic()
        self.server.tgi.observe_job(job, now)
        if isinstance(job.failure, WaitedTooLong):
            self.count("RollingBatchTimeout")
        if job.started_at is None:
            return
        self._observe("QueueTime", (job.started_at - job.created_at) * 1e6)
        self._observe("RequestLatency", (now - job.created_at) * 1e6)
        if job.first_token_at is not None:
            self._observe("TimeToFirstToken", (job.first_token_at - job.created_at) * 1e6)
            self._observe("TokenLatency", (now - job.started_at) * 1e6 / job.tokens)
            self._observe("TokenThroughput", job.tokens / max(now - job.started_at, 1e-6))
            self._observe("OutputTokens", job.tokens)

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)
        if self._window and name in _PER_REQUEST:
            self._samples[name].append(value)
            if len(self._samples[name]) >= self._window:
                self._publish_percentiles(name, sorted(self._samples.pop(name)))

    def _publish_percentiles(self, name: str, ordered: list[float]) -> None:
        for rank in (50, 90):
            value = ordered[math.ceil(len(ordered) * rank / 100) - 1]
            self.set(f"{name}_p{rank}", value)
            logger.info("%s_p%d.%s:%.10g|#Model:%s", name, rank, _PER_REQUEST[name][1], value, repr(self._label)[1:-1])
