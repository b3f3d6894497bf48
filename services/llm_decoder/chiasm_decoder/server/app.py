"""The decoder's HTTP service: a plain ASGI app around the engine's thread."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from fastapi import Request, Response

from chiasm_core.budget import Budget, with_queues_for
from chiasm_core.machine import free_host_memory
from chiasm_core.protocol.messages import GenerateRequest, MatchRequest, MatchResponse
from chiasm_core.protocol.wire import json_line
from chiasm_core.settings import DecoderSettings
from chiasm_core.web.http import Stream
from chiasm_core.web.service import Service
from chiasm_core.web.wire import Endpoint, reply
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.engine.thread import EngineThread
from chiasm_decoder.inputs.feeder import Feeder
from chiasm_decoder.inputs.sources import Post, over_tcp
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.server.admission import admit
from chiasm_decoder.server.metrics import EngineMetrics


class Decoder:
    """Must be made inside the event loop that will serve `app`."""

    def __init__(
        self, engine: Engine, fingerprint: str, settings: DecoderSettings, post: Post = over_tcp
    ) -> None:
        self.engine = engine
        self.settings = settings = with_queues_for(settings, engine.capacity.queue, free_host_memory())
        self.engine_thread = EngineThread(engine, settings.stall_seconds)
        self.feeder = Feeder(self.engine_thread, fingerprint, settings, post)
        self.places = Budget(settings.max_queued_sequences, "sequences")
        self.app = Service(
            settings.model, {"/generate": "text_completion"}, healthy=lambda: self.engine_thread.healthy
        )
        self.app.registry.register(EngineMetrics(engine, self.feeder.memory))
        precision, adapters = engine.model.precision, engine.model.adapters[1:]
        self.endpoint = Endpoint(
            self.app,
            settings,
            fingerprint,
            precision,
            adapters,
            self.feeder.max_bytes,
            engine.capacity.context,
            settings.max_queued_sequences if engine.capacity.queue else 0,
        )
        self.app.post("/match")(self.match)
        self.app.post("/generate")(self.generate)

    async def match(self, request: Request) -> Response:
        async with self.endpoint.message(request, MatchRequest) as message:
            blocks, sequences = self.engine.blocks.match(message.blocks), len(self.engine_thread.outboxes)
            return reply(
                MatchResponse(blocks, sequences, full=sequences >= self.engine.capacity.max_sequences)
            )

    async def generate(self, request: Request) -> Response:
        async with AsyncExitStack() as held:
            message = await held.enter_async_context(self.endpoint.message(request, GenerateRequest))
            held.enter_context(self.places.account(message.tenant))(1)
            lines = self._lines(message, await admit(message, self.engine))
            # The sequence starts after the headers have left, so a gateway knows which were in a crash.
            return Stream(lines, "application/x-ndjson", self.settings.send_seconds, held.pop_all())

    async def _lines(self, request: GenerateRequest, sequence: Sequence) -> AsyncGenerator[bytes, None]:
        with self.engine_thread.outbox(sequence) as outbox:
            feeding = asyncio.create_task(self.feeder.feed(request, sequence, outbox.put_nowait))
            try:
                async with aclosing(self.engine_thread.updates(outbox)) as updates:
                    async for update in updates:
                        yield json_line(update)
            finally:
                feeding.cancel()
