"""Holds back background work in the gateway and the encoders while a live request waits for its first token.

An encoder gives way to live tiles by itself. But it may share its cores or its GPU with a decoder, and it
never hears of a prompt that has no new image.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from chiasm_core.errors import RequestError
from chiasm_core.machine import usable_cores
from chiasm_core.protocol.messages import TileKeys
from chiasm_core.protocol.services import EncoderApi


async def pause(encoder: EncoderApi) -> None:
    with suppress(RequestError):  # the calls that need this encoder will notice that it has failed
        await encoder.pause(TileKeys([]))


class LiveRequests:
    def __init__(self) -> None:
        self.num_waiting = 0
        self.none_waiting = asyncio.Event()
        self.none_waiting.set()
        self.background_slots = asyncio.Semaphore(max(1, usable_cores() // 2))
        self.background_calls: Counter[EncoderApi] = Counter()
        self.pauses: dict[EncoderApi, asyncio.Task[None]] = {}

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts a live request as waiting for its first token."""
        self.num_waiting += 1
        self._update()
        try:
            yield
        finally:
            self.num_waiting -= 1
            self._update()

    @asynccontextmanager
    async def background_turn(self) -> AsyncIterator[None]:
        """Admits background preprocessing, a few images at a time, so that no live image queues behind it."""
        async with self.background_slots:
            await self.none_waiting.wait()
            yield

    @contextmanager
    def background_call(self, encoder: EncoderApi) -> Iterator[None]:
        """Counts a call in which the encoder works on background tiles."""
        self.background_calls[encoder] += 1
        self._update()
        try:
            yield
        finally:
            self.background_calls -= Counter([encoder])

    def _update(self) -> None:
        if self.num_waiting:
            self.none_waiting.clear()
            for encoder in self.background_calls.keys() - self.pauses.keys():
                self.pauses[encoder] = asyncio.create_task(pause(encoder))
        else:
            self.none_waiting.set()
            while self.pauses:
                self.pauses.popitem()[1].cancel()
