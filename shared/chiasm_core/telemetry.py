"""Ties a request's traces, timings and log lines together across the services."""

import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from opentelemetry import propagate, trace
from prometheus_client import Histogram

from chiasm_core.errors import RequestError

tracer = trace.get_tracer("chiasm")

SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92)
DURATION = Histogram(
    "gen_ai_server_request_duration_seconds",
    "From a request's first byte to its answer's last. error_type is the HTTP status of a failure.",
    ["gen_ai_operation_name", "gen_ai_request_model", "error_type"],
    buckets=SECONDS,
)
STAGES = Histogram("chiasm_stage_seconds", "Time in each stage of a request.", ["stage"], buckets=SECONDS)


@dataclass
class RequestRecord:
    """What is recorded about the request being served, for its log line, headers and metrics."""

    id: str
    operation: str = ""  # its gen_ai.operation.name, if it does a model's work
    is_background: bool = False  # no client waits for it, so it stays out of the latency histograms
    model: str = ""  # the served model that it is for, once that is known
    labels: dict[str, str] = field(default_factory=dict)  # its key's name, and its model's or adapter's
    started: float = field(default_factory=time.perf_counter)
    stages: dict[str, float] = field(default_factory=dict)
    status: int = 499  # until an answer begins; a stream that fails later changes it again
    refusal: dict[str, str] = field(default_factory=dict)  # its code and field
    counts: Counter[str] = field(default_factory=Counter)  # of tokens and tiles


current: ContextVar[RequestRecord | None] = ContextVar("visit", default=None)


def note_stage(name: str, seconds: float) -> None:
    if request_record := current.get():
        request_record.stages[name] = request_record.stages.get(name, 0) + seconds
    if not (request_record and request_record.is_background):
        STAGES.labels(name).observe(seconds)


def note_refusal(error: RequestError) -> None:
    """Records an error's code for the request's log line, but not its message, which may hold user data."""
    if request_record := current.get():
        code = error.code or ("server_error" if error.status >= 500 else "invalid_request")
        request_record.status = error.status
        request_record.refusal = {"code": code} | ({"param": printable(error.param)} if error.param else {})


def printable(name: str) -> str:
    """Shortens and escapes a path or a field's name, so that it is one word of a log line."""
    return quote(name[:120], safe="/[]", errors="replace")


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Times a stage for Server-Timing, the metrics and the trace."""
    started = time.perf_counter()
    try:
        # An exception's message may quote the request, so it stays out of the trace.
        with tracer.start_as_current_span(name, record_exception=False, set_status_on_exception=False):
            yield
    finally:
        note_stage(name, time.perf_counter() - started)


def onward_headers() -> dict[str, str]:
    """The headers that carry the current request's id and trace context to another service."""
    headers = {"x-request-id": request_record.id} if (request_record := current.get()) else {}
    propagate.inject(headers)
    return headers


def add_request_id(record: logging.LogRecord) -> bool:
    record.request_id = request_record.id if (request_record := current.get()) else "-"
    return True


def start_logging(service: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    form = f"%(asctime)s {service} %(levelname)s [%(request_id)s] %(message)s"
    logging.basicConfig(format=form, datefmt="%Y-%m-%dT%H:%M:%S", handlers=[handler], force=True)
    # Only Chiasm's own loggers follow the level: libraries' debug lines would hold users' data.
    for package in ("chiasm", "chiasm_core", "chiasm_gateway", "chiasm_encoder", "chiasm_decoder"):
        logging.getLogger(package).setLevel(level.upper())


def start_tracing(service: str) -> None:
    """Exports spans over OTLP/HTTP if OpenTelemetry's variables name an endpoint."""
    if not (
        os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    ):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME") or f"chiasm-{service}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
