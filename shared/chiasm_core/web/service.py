"""The app that each service starts from: OpenAI-shaped errors, /health, /metrics and telemetry."""

import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, CollectorRegistry, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm_core.errors import RequestError, Unavailable
from chiasm_core.telemetry import DURATION, RequestRecord, current, printable
from chiasm_core.web.http import error_response

log = logging.getLogger(__name__)
PROBES = ("/health", "/ready", "/metrics")


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    known = error if isinstance(error, HTTPException) else HTTPException(500)
    refusal = RequestError(f"{known.detail}: {request.method} {request.scope['path']}")
    refusal.status = known.status_code
    response = error_response(refusal)
    response.headers.update(known.headers or {})
    return response


class Observed:
    """Middleware that adds x-request-id and Server-Timing, logs requests, and times the `operations`."""

    def __init__(
        self, app: ASGIApp, models: Sequence[str], operations: Mapping[str, str], level: int
    ) -> None:
        self.app = app
        self.model = models[0] if len(models) == 1 else ""  # for a request that fails before it names one
        self.operations = operations
        self.level = level
        for name in operations.values():  # a rate needs the zero before the first request
            for model in models:
                DURATION.labels(name, model, "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        record = RequestRecord(
            given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else f"req_{secrets.token_hex(12)}",
            self.operations.get(scope["path"], ""),
        )
        current.set(record)

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                stages = record.stages | {"total": time.perf_counter() - record.started}
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = record.id
                headers["server-timing"] = ", ".join(
                    f"{name};dur={1000 * s:.1f}" for name, s in stages.items()
                )
            await send(message)

        try:
            return await self.app(scope, receive, stamped)
        finally:
            self._record(scope, record)

    def _record(self, scope: Scope, record: RequestRecord) -> None:
        seconds, failed = time.perf_counter() - record.started, record.status >= 400
        if record.operation:
            model = record.model or self.model
            DURATION.labels(record.operation, model, record.status if failed else "").observe(seconds)
        if scope["path"] in PROBES or (scope["method"] in ("GET", "HEAD", "OPTIONS") and not failed):
            return
        facts: dict[str, object] = {**record.refusal, **record.counts}
        facts |= {name: printable(label) for name, label in record.labels.items()}
        if record.status == 405 or (record.status == 404 and "endpoint" not in scope):
            facts = {"code": "unknown_route", "method": printable(scope["method"])}
        details = "".join(f" {name}={value}" for name, value in facts.items())
        log.log(self.level, "%s %d in %.3f s%s", printable(scope["path"]), record.status, seconds, details)


class Service(FastAPI):
    def __init__(
        self,
        models: Sequence[str],
        operations: Mapping[str, str],
        public: bool = False,
        healthy: Callable[[], bool] = lambda: True,
        lifespan: Any = None,
        more_metrics: Callable[[Request, bytes], Awaitable[bytes]] | None = None,
    ) -> None:
        """`operations` maps the paths that do a model's work to their gen_ai.operation.name.

        `more_metrics` is given this process's report, and returns the one to answer with.
        """
        super().__init__(
            title="Chiasm",
            openapi_url="/openapi.json" if public else None,
            docs_url=None,
            redoc_url=None,
            lifespan=lifespan,
            telemetry={
                "exclude": lambda scope: scope["path"] not in operations,
                "metrics": False,
                "logs": False,
                "operation_spans": False,
            },
        )
        self.more_metrics = more_metrics
        self.observed = models, operations, logging.INFO if public else logging.DEBUG
        self.healthy = healthy
        self.registry = CollectorRegistry()
        self.registry.register(REGISTRY)
        for kind in (RequestError, ClientDisconnect, HTTPException, Exception):
            self.add_exception_handler(kind, on_error)
        self.get("/health")(self.health)
        self.get("/metrics", response_class=Response)(self.metrics)

    def build_middleware_stack(self) -> ASGIApp:
        return Observed(super().build_middleware_stack(), *self.observed)  # outermost, to see a 500 too

    def check_health(self) -> None:
        if not self.healthy():
            raise Unavailable("This replica has stopped working.")

    async def health(self) -> dict[str, str]:
        """Succeeds while the process works, whether or not it is ready for requests."""
        self.check_health()
        return {"status": "ok"}

    async def metrics(self, request: Request) -> Response:
        """Prometheus metrics."""
        report = generate_latest(self.registry)
        if self.more_metrics:
            report = await self.more_metrics(request, report)
        return Response(report, media_type=CONTENT_TYPE_PLAIN_0_0_4)
