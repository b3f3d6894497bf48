"""Runs requests that only fill the prefix cache, at a priority at which they delay no other."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import Priority
from chiasm_core.telemetry import RequestRecord, current
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.conversation import Chat

MAX_PREFETCHES = 64
PREFETCH_SECONDS = 300  # on a decoder that is never idle, it gives up its memory after this long


class Prefetcher:
    def __init__(self, generate: Callable[[Chat, RequestContext], Awaitable[object]]) -> None:
        self.generate = generate
        self.tasks: set[asyncio.Task[None]] = set()

    def start(self, chat: Chat, cause: RequestContext) -> None:
        """Prefills `chat` for the tenant of the request `cause`, unless the gateway is short of room."""
        size = sum(len(part.source) for part in chat.attachments)
        if len(self.tasks) < MAX_PREFETCHES and cause.can_spare(size):
            self.tasks.add(task := asyncio.create_task(self._run(chat, size, cause)))
            task.add_done_callback(self.tasks.discard)

    async def close(self) -> None:
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    async def _run(self, chat: Chat, size: int, cause: RequestContext) -> None:
        record = current.get() or RequestRecord(cause.id)
        current.set(RequestRecord(record.id, is_background=True, labels=record.labels))
        with suppress(RequestError, TimeoutError):  # the next turn then has a cache miss, and no more
            async with asyncio.timeout(PREFETCH_SECONDS), AsyncExitStack() as held:
                charge = held.enter_context(cause.memory.account(cause.tenant))
                charge(size)
                ctx = RequestContext(cause.tenant, charge, held, cause.memory, cause.live, Priority.IDLE)
                await self.generate(chat, ctx)
