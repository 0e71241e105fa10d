"""OpenTelemetry's spans and histograms for generative AI, sent over OTLP. Its own variables configure it."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from frontend.jobs.caller import RequestRecord
from frontend.metrics.span_messages import describe_messages
from protocol import RELEASE
from protocol.errors import missing_extra, shorten

logger = logging.getLogger(__name__)

_BUCKETS = {
    "request.duration": [0.01 * 2**power for power in range(14)],
    "time_to_first_token": [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10],
    "time_per_output_token": [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5],
}
# By a word in the route. Any other completes a text.
_OPERATIONS = {
    **dict.fromkeys(("chat", "messages", "responses"), "chat"),
    "embed": "embeddings",
    "rerank": "rerank",
    "audio": "transcription",
}


def start_telemetry(environment: Mapping[str, str]) -> "Telemetry | None":
    signals = {
        signal
        for signal in ("TRACES", "METRICS")
        if environment.get("OTEL_EXPORTER_OTLP_ENDPOINT") or environment.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
        if environment.get(f"OTEL_{signal}_EXPORTER") != "none"
    }
    if not signals:
        return None
    # A platform may set these variables for all its programs, so neither fault stops the start.
    if environment.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf") != "http/protobuf":
        logger.warning("No traces are sent, since OTEL_EXPORTER_OTLP_PROTOCOL is not http/protobuf")
        return None
    try:
        return Telemetry(signals, environment)
    except ImportError:
        logger.warning("%s", missing_extra("Tracing", "opentelemetry-exporter-otlp-proto-http", "otel"))
        return None


class Telemetry:
    """The library sends from threads of its own, and what is left at exit."""

    def __init__(self, signals: set[str], environment: Mapping[str, str]) -> None:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        capture = environment.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").strip().lower()
        self.captures_text = "TRACES" in signals and capture in ("true", "span_only", "span_and_event")
        is_named = "OTEL_SERVICE_NAME" in environment or "service.name" in environment.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        resource = Resource.create({} if is_named else {"service.name": "rollserve"})
        traces = TracerProvider(resource=resource)
        if "TRACES" in signals:
            traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        readers = [PeriodicExportingMetricReader(OTLPMetricExporter())] if "METRICS" in signals else []
        meter = MeterProvider(readers, resource).get_meter("rollserve", RELEASE)
        self._tracer = traces.get_tracer("rollserve", RELEASE)
        self._histograms = {
            name: meter.create_histogram(f"gen_ai.server.{name}", "s", explicit_bucket_boundaries_advisory=buckets)
            for name, buckets in _BUCKETS.items()
        }

    def observe(self, record: RequestRecord) -> None:
        """A request that names no model has no span."""
        from opentelemetry import propagate, trace

        if not record.model:
            return
        seconds, ended, first = time.monotonic() - record.began_at, time.time_ns(), record.first_token_seconds
        route = "" if record.path.startswith(("/predictions/", "/models/", "/v2/models/")) else record.path
        operation = next((name for word, name in _OPERATIONS.items() if word in route), "text_completion")
        common: dict[str, Any] = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "rollserve"}
        common |= dict.fromkeys(("gen_ai.request.model", "gen_ai.response.model"), record.model)
        if record.server and record.server[1]:
            common |= {"server.address": record.server[0], "server.port": record.server[1]}
        if has_failed := record.status >= 400 or record.finish_reason in ("error", "cancelled"):
            common["error.type"] = str(record.status if record.status >= 400 else record.finish_reason)
        self._histograms["request.duration"].record(seconds, common)
        if first is not None and not has_failed:
            self._histograms["time_to_first_token"].record(first, common)
            if later := record.count("tokens") - 1:
                self._histograms["time_per_output_token"].record((seconds - first) / later, common)

        parent, began = propagate.extract(record.trace_headers), ended - int(seconds * 1e9)
        attributes = common | {name: value for name, value in _describe(record).items() if value is not None}
        attributes |= describe_messages(record) if record.keeps_text else {}
        name = f"{operation} {record.model}"
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=began)
        if has_failed and record.status not in range(400, 424):
            span.set_status(trace.StatusCode.ERROR)
        span.end(ended)


def _describe(record: RequestRecord) -> dict[str, Any]:
    asked = {"choice.count" if name == "n" else name: value for name, value in record.settings.items()}
    return {
        **{f"gen_ai.request.{name}": value for name, value in asked.items() if abs(value) < 2**63},
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.finish_reasons": record.finish_reason and [record.finish_reason],
        "gen_ai.usage.input_tokens": record.count("input_tokens"),
        "gen_ai.usage.output_tokens": record.count("tokens"),
        "gen_ai.usage.cache_read.input_tokens": record.count("cached_tokens"),
        "gen_ai.usage.reasoning.output_tokens": sum(reader.thought_tokens for reader in record.readers),
        "gen_ai.latency.time_in_queue": record.queue_seconds,
        "gen_ai.latency.time_to_first_token": record.first_token_seconds,
        "http.response.status_code": record.status,
        "url.path": shorten(record.path, 256),
        "rollserve.request.id": shorten(record.id, 256),
        "rollserve.key": record.caller and record.caller.entry.name,
    }
