"""The gateway's FastAPI app: the HTTP fronts over `serving.Gateway`, connected to remote replicas."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from chiasm_core.errors import Unavailable
from chiasm_core.protocol.wire import call_headers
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
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.clients.replicas import Replicas
from chiasm_gateway.serving.gateway import Gateway

ENDPOINTS: tuple[Endpoint[Any], ...] = (*openai.ENDPOINTS, *anthropic.ENDPOINTS, *tokenize.ENDPOINTS, ENCODE)


def over_tcp() -> aiohttp.BaseConnector:
    return aiohttp.TCPConnector(limit=0)  # the queues are bounded where they are served


def create_app(
    settings: GatewaySettings, connector: Callable[[], aiohttp.BaseConnector] = over_tcp
) -> FastAPI:
    gateway = Gateway(settings)
    watchers: list[asyncio.Task[None]] = []

    def healthy() -> bool:
        """A gateway whose watcher has died would never notice a replica again, so it should be replaced."""
        return not any(watcher.done() for watcher in watchers)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            session = aiohttp.ClientSession(
                connector=connector(),
                headers=call_headers(gateway.model.fingerprint, settings.secret),
                timeout=aiohttp.ClientTimeout(),
            )
            await stack.enter_async_context(session)
            encoders = Replicas("encoder", settings.encoder_urls, session, settings)
            decoders = Replicas("decoder", settings.decoder_urls, session, settings)
            for watch in (
                encoders.watch(),
                decoders.watch(),
                decoders.report_places(gateway.admission.resize),
            ):
                watchers.append(asyncio.create_task(watch))
                stack.callback(watchers[-1].cancel)
            async with gateway.running(
                Encoders(encoders, share_a_store=bool(settings.redis_url)), Decoders(decoders)
            ):
                yield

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
        _, pipeline = gateway.resolve(None)
        counts = {r.service: len(r.ready()) for r in (pipeline.encoders.replicas, pipeline.decoders.replicas)}
        if absent := [service for service, count in counts.items() if not count]:
            raise Unavailable(f"No {' and no '.join(absent)} is ready.")
        return {f"{service}s": count for service, count in counts.items()}

    document_bodies(app, ENDPOINTS)
    return app
