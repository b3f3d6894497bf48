"""The gateway's FastAPI app: it serves `Gateway` over HTTP, and connects it to encoders and decoders."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from chiasm_core.errors import Unavailable
from chiasm_core.settings import GatewaySettings
from chiasm_core.web.service import Service
from chiasm_gateway.api.anthropic import endpoints as anthropic
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.file_routes import create_file_router
from chiasm_gateway.api.http import add_endpoint, document_bodies
from chiasm_gateway.api.info_routes import create_info_router
from chiasm_gateway.api.native import tokenize
from chiasm_gateway.api.native.encode import ENCODE
from chiasm_gateway.api.openai import endpoints as openai
from chiasm_gateway.api.playground import create_playground_router
from chiasm_gateway.api.playground.previews import PREVIEWS
from chiasm_gateway.api.site_guard import SiteGuard
from chiasm_gateway.clients.connect import remote_clients
from chiasm_gateway.serving.gateway import Gateway

ENDPOINTS: tuple[Endpoint[Any], ...] = (*openai.ENDPOINTS, *anthropic.ENDPOINTS, *tokenize.ENDPOINTS, ENCODE)


def create_app(settings: GatewaySettings) -> FastAPI:
    gateway = Gateway(settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with (
            remote_clients(settings, gateway.model.fingerprint, gateway.admission.resize) as clients,
            gateway.running(clients.encoders, clients.decoders),
        ):
            app.state.clients = clients
            yield

    def healthy() -> bool:
        return bool(app.state.clients.healthy)

    operations = {endpoint.path: endpoint.operation for endpoint in ENDPOINTS if endpoint.operation}
    app = Service(settings.model_names[0], operations, public=True, healthy=healthy, lifespan=lifespan)
    for endpoint in ENDPOINTS:
        add_endpoint(app, gateway, endpoint)
    add_endpoint(app, gateway, PREVIEWS, documented=False)
    app.include_router(create_info_router(gateway))
    app.include_router(create_file_router(gateway))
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
    async def ready() -> dict[str, int]:
        """Succeeds when a request could be served, and counts the replicas that are ready."""
        app.check_health()
        counts = app.state.clients.ready_counts()
        if absent := [service for service, count in counts.items() if not count]:
            raise Unavailable(f"No {' and no '.join(absent)} is ready.")
        return {f"{service}s": count for service, count in counts.items()}

    document_bodies(app, ENDPOINTS)
    return app
