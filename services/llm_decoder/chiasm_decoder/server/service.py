"""The decoder as a plain object: it admits sequences to the engine's thread and streams their outputs."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Self

from chiasm_core.budget import Budget, with_queues_for
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.errors import ReplicaLost
from chiasm_core.live_adapters import LiveAdapters
from chiasm_core.machine import free_host_memory
from chiasm_core.protocol.messages import (
    GenerateOutput,
    GenerateRequest,
    LoadAdapter,
    MatchRequest,
    MatchResponse,
    ReplicaStatus,
)
from chiasm_core.protocol.services import EncoderApi
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.engine.thread import EngineThread
from chiasm_decoder.inputs.feeder import Feeder
from chiasm_decoder.inputs.sources import EmbeddingSources
from chiasm_decoder.parallel.executor import Executor
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.server.admission import admit


class DecoderService:
    """Implements DecoderApi. Create it inside the event loop that will call it."""

    def __init__(
        self, engine: Engine, fingerprint: str, settings: DecoderSettings, encoder: EncoderApi | None = None
    ) -> None:
        """Embeddings come from `encoder` if it is given, and otherwise from the URLs in each request."""
        model, capacity = engine.model, engine.capacity
        self.engine = engine
        self.settings = settings = with_queues_for(settings, capacity.queue, free_host_memory())
        queue_capacity = settings.max_queued_sequences if capacity.queue else 0
        adapters = list(filter(None, model.adapters))
        self.info = ReplicaStatus(fingerprint, model.precision, adapters, capacity.context, queue_capacity)
        self.adapters = LiveAdapters(settings, self.info, self._fill_slot)
        self.slots = Budget(settings.max_queued_sequences, "sequences")
        self.engine_thread = EngineThread(engine, settings.stall_seconds)
        self.sources = EmbeddingSources(model.backend, fingerprint, settings, encoder)
        self.feeder = Feeder(self.engine_thread, self.sources, settings.max_queued_bytes)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.engine_thread.close()
        await self.sources.close()

    async def status(self) -> ReplicaStatus:
        if not self.engine_thread.healthy:
            raise ReplicaLost("its engine has stopped working")
        return self.info

    async def load_adapter(self, request: LoadAdapter) -> ReplicaStatus:
        return await self.adapters.load(request)

    async def _fill_slot(self, slot: int, adapter: Adapter) -> None:
        await self.engine_thread.wait_for_commands()  # the slot's last sequence may only just have ended
        forward = self.engine.runner.forward
        owner = forward if isinstance(forward, Executor) else self.engine.model
        await asyncio.to_thread(owner.load_adapter, slot, adapter)

    async def match(self, request: MatchRequest) -> MatchResponse:
        blocks, sequences = self.engine.cache.match(request.blocks), len(self.engine_thread.outboxes)
        return MatchResponse(blocks, sequences, full=sequences >= self.engine.capacity.max_sequences)

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[AsyncIterator[GenerateOutput]]:
        self.slots.check_room_for(request.priority)
        with self.adapters.using(request.adapter), self.slots.account(request.tenant) as charge:
            charge(1)
            async with aclosing(self._outputs(request, await admit(request, self.engine))) as outputs:
                yield outputs

    async def _outputs(
        self, request: GenerateRequest, sequence: Sequence
    ) -> AsyncGenerator[GenerateOutput, None]:
        """The sequence starts at the first read, so a gateway knows which sequences were in a crash."""
        with self.engine_thread.outbox(sequence) as outbox:
            feeding = asyncio.create_task(self.feeder.feed(request, sequence, outbox.put_nowait))
            try:
                async with aclosing(self.engine_thread.updates(outbox)) as outputs:
                    async for output in outputs:
                        yield output
            finally:
                feeding.cancel()
