"""The gateway's FastAPI app: it serves `Gateway` over HTTP, and connects it to encoders and decoders."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from chiasm_core.served_models import each_model
from chiasm_core.settings import GatewaySettings
from chiasm_core.web.service import Service
from chiasm_gateway.api.adapter_routes import create_adapter_router
from chiasm_gateway.api.anthropic import endpoints as anthropic
from chiasm_gateway.api.batches.routes import create_batch_router
from chiasm_gateway.api.batches.worker import BatchWorker
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.file_routes import create_file_router
from chiasm_gateway.api.http import add_endpoint, document_bodies
from chiasm_gateway.api.info_routes import create_info_router
from chiasm_gateway.api.native import tokenize
from chiasm_gateway.api.native.encode import ENCODE
from chiasm_gateway.api.openai import endpoints as openai
from chiasm_gateway.api.playground import create_playground_router
from chiasm_gateway.api.playground.previews import PREVIEWS
from chiasm_gateway.api.response_routes import create_response_router
from chiasm_gateway.api.search import embeddings, scores
from chiasm_gateway.api.site_guard import SiteGuard
from chiasm_gateway.api.status_routes import MetricsReport, readiness
from chiasm_gateway.clients.connect import remote_clients
from chiasm_gateway.serving.gateway import Gateway

ENDPOINTS: tuple[Endpoint[Any], ...] = (
    *openai.ENDPOINTS,
    *anthropic.ENDPOINTS,
    *embeddings.ENDPOINTS,
    *scores.ENDPOINTS,
    *tokenize.ENDPOINTS,
    ENCODE,
)


def create_app(settings: GatewaySettings) -> FastAPI:
    gateway = Gateway(settings)
    batches = BatchWorker(gateway, ENDPOINTS)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            clients = {}
            for own, (name, model) in zip(each_model(settings), gateway.models.items(), strict=True):
                resize = partial(gateway.admission.resize, model=name)
                connected = remote_clients(own, model.fingerprint, model.takes_images, resize)
                clients[name] = await stack.enter_async_context(connected)
            await stack.enter_async_context(gateway.running(clients))
            await stack.enter_async_context(batches.running())
            yield

    def healthy() -> bool:
        return all(clients.healthy for clients in gateway.clients.values())

    operations = {endpoint.path: endpoint.operation for endpoint in ENDPOINTS if endpoint.operation}
    app = Service(
        list(gateway.models),
        operations,
        public=True,
        healthy=healthy,
        lifespan=lifespan,
        more_metrics=MetricsReport(gateway, settings),
    )
    for endpoint in ENDPOINTS:
        add_endpoint(app, gateway, endpoint)
    add_endpoint(app, gateway, PREVIEWS, documented=False)
    app.include_router(create_info_router(gateway))
    app.include_router(create_adapter_router(gateway))
    app.include_router(create_file_router(gateway))
    app.include_router(create_batch_router(batches))
    app.include_router(create_response_router(gateway, settings))
    app.include_router(create_playground_router())
    if not settings.api_key:
        app.add_middleware(SiteGuard, settings=settings)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )

    @app.get("/ready")
    async def ready(model: str | None = None) -> dict[str, Any]:
        """Succeeds when a request could be served, for `model` or for any, and counts the ready replicas."""
        app.check_health()
        return readiness(gateway, model)

    document_bodies(app, ENDPOINTS)
    return app
