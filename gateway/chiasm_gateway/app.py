"""Puts the gateway together."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from typing import Any

import aiohttp
from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from chiasm_core.errors import Unavailable
from chiasm_core.protocol.wire import call_headers
from chiasm_core.settings import GatewaySettings
from chiasm_core.store import RedisStore
from chiasm_core.web.service import Service
from chiasm_gateway.access import files_url
from chiasm_gateway.admission import Gate
from chiasm_gateway.api.anthropic.routes import MESSAGES_BODIES, create_messages_router
from chiasm_gateway.api.common.intake import Intake, body_schemas
from chiasm_gateway.api.native.encode_route import EncodeRequest, create_encode_router
from chiasm_gateway.api.native.token_routes import TOKEN_BODIES, create_token_router
from chiasm_gateway.api.openai.file_routes import create_file_router
from chiasm_gateway.api.openai.routes import OPENAI_BODIES, create_router
from chiasm_gateway.api.playground import create_playground_router
from chiasm_gateway.api.site_guard import SiteGuard
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.clients.replicas import Replicas
from chiasm_gateway.media.attachments import Attachments
from chiasm_gateway.media.cutting import Cutting
from chiasm_gateway.media.embeddings import Embeddings
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.images.sources import Sources
from chiasm_gateway.media.named import NamedMedia
from chiasm_gateway.media.pdf.renderer import Pdfs
from chiasm_gateway.media.video.planning import Videos
from chiasm_gateway.serving.model import load_model
from chiasm_gateway.serving.pipeline import Pipeline

OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "text_completion",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
}


def over_tcp() -> aiohttp.BaseConnector:
    return aiohttp.TCPConnector(limit=0)  # the queues are bounded where they are served


def create_app(
    settings: GatewaySettings, connector: Callable[[], aiohttp.BaseConnector] = over_tcp
) -> FastAPI:
    gate, files, pdfs = Gate(settings), Files(files_url(settings)), Pdfs(settings)
    model = load_model(settings)
    watchers: list[asyncio.Task[None]] = []

    def healthy() -> bool:
        """With no watcher it would never notice a replica again, so it should be replaced."""
        return not any(watcher.done() for watcher in watchers)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with AsyncExitStack() as stack:
            session = aiohttp.ClientSession(
                connector=connector(),
                headers=call_headers(model.fingerprint, settings.secret),
                timeout=aiohttp.ClientTimeout(),
            )
            await stack.enter_async_context(session)
            encoders = Replicas("encoder", settings.encoder_urls, session, settings)
            decoders = Replicas("decoder", settings.decoder_urls, session, settings)
            for watch in (encoders.watch(), decoders.watch(), decoders.report_places(gate.make_room)):
                watchers.append(asyncio.create_task(watch))
                stack.callback(watchers[-1].cancel)
            store = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else None
            if store:
                stack.push_async_callback(store.close)
            sources = Sources(settings)
            stack.push_async_callback(sources.close)
            embeddings, named = Embeddings(settings, model.row_width), NamedMedia(settings, store)
            videos = Videos(model.video, settings, sources, files)
            attachments = Attachments(settings, sources, files, pdfs, embeddings, videos)
            cutting = Cutting(model.geometry, settings, store)
            clients = Encoders(encoders, share_a_store=store is not None), Decoders(decoders)
            yield {"pipeline": Pipeline(model, settings, named, attachments, cutting, *clients)}

    app = Service(settings.model_names[0], OPERATIONS, public=True, healthy=healthy, lifespan=lifespan)
    intake = Intake(settings, gate)
    app.include_router(create_router(intake))
    app.include_router(create_messages_router(intake))
    app.include_router(create_token_router(intake))
    app.include_router(create_encode_router(intake))
    app.include_router(create_file_router(settings, gate, files))
    app.include_router(create_playground_router(intake))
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
    async def ready(request: Request) -> dict[str, int]:
        """A request would be served. The answer counts the replicas that are ready."""
        app.check_health()
        pipeline: Pipeline = request.state.pipeline
        counts = {r.service: len(r.ready()) for r in (pipeline.encoders.replicas, pipeline.decoders.replicas)}
        if absent := [service for service, count in counts.items() if not count]:
            raise Unavailable(f"No {' and no '.join(absent)} is ready.")
        return {f"{service}s": count for service, count in counts.items()}

    @app.get("/version")
    async def release(request: Request) -> dict[str, str]:
        gate.tenant(request)
        return {"version": version("chiasm")}

    bodies = body_schemas(*OPENAI_BODIES, *MESSAGES_BODIES, *TOKEN_BODIES, EncodeRequest)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies)
    return app
