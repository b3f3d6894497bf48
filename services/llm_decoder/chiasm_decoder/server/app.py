"""The decoder's HTTP app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from chiasm_core.protocol.messages import GenerateRequest, LoadAdapter, MatchRequest
from chiasm_core.protocol.wire import json_line
from chiasm_core.web.replica_app import Chunks, ReplicaApp
from chiasm_decoder.server.metrics import EngineMetrics
from chiasm_decoder.server.service import DecoderService


def create_app(decoder: DecoderService) -> ReplicaApp:
    @asynccontextmanager
    async def generate(request: GenerateRequest) -> AsyncIterator[Chunks]:
        async with decoder.generate(request) as outputs:
            yield (json_line(output) async for output in outputs)

    app = ReplicaApp(
        decoder.settings,
        decoder.info,
        {"/generate": "text_completion"},
        decoder.feeder.max_bytes,
        healthy=lambda: decoder.engine_thread.healthy,
    )
    app.registry.register(EngineMetrics(decoder.engine, decoder.feeder.memory))
    app.add_call("/load_adapter", LoadAdapter, decoder.load_adapter)
    app.add_call("/match", MatchRequest, decoder.match)
    app.add_stream("/generate", GenerateRequest, generate)
    return app
