"""Fetches tiles' embeddings from Redis or the encoders, into host memory that the device can copy from."""

import asyncio
import mmap
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.errors import ReplicaLost, Unprocessable
from chiasm_core.protocol.messages import EmbeddingsFrame, GenerateRequest, TileKeys
from chiasm_core.protocol.services import EncoderApi
from chiasm_core.protocol.wire import call_headers, download_embeddings
from chiasm_core.settings import DecoderSettings
from chiasm_core.store import RedisStore
from chiasm_core.tasks import together
from chiasm_core.telemetry import onward_headers

T = TypeVar("T")
Receive = Callable[[str, Tensor], bool]  # takes a tile's key and bytes, and says whether they were valid


class EncoderLost(Exception):
    """The encoder at `url` failed. An empty `url` means that the request names no encoder for a tile."""

    def __init__(self, url: str, cause: object) -> None:
        super().__init__(str(cause))
        self.url = url


class EmbeddingSources:
    def __init__(
        self, backend: Backend, fingerprint: str, settings: DecoderSettings, encoder: EncoderApi | None
    ) -> None:
        self.backend = backend
        self.local_encoder = encoder
        self.headers = call_headers(fingerprint, settings.secret)
        self.redis = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else None
        if self.redis:  # its client gets an event loop of its own, since the server's has tokens to send
            self.redis_loop = asyncio.new_event_loop()
            self.redis_thread = threading.Thread(
                target=self.redis_loop.run_forever, name="redis", daemon=True
            )
            self.redis_thread.start()

    async def close(self) -> None:
        if self.redis:
            await self._in_redis_loop(self.redis.close())
            self.redis_loop.call_soon_threadsafe(self.redis_loop.stop)
            await asyncio.to_thread(self.redis_thread.join)
            self.redis_loop.close()

    async def fetch(
        self,
        request: GenerateRequest,
        tiles: list[str],
        receive: Receive,
        ask_for_pixels: Callable[[list[str]], None],
    ) -> None:
        """Passes each tile to `receive` as it arrives. `ask_for_pixels` is called at most once."""
        cached = await self._in_redis_loop(self.redis.get(tiles)) if self.redis and tiles else {}
        by_encoder: dict[str, list[str]] = {}
        for tile in tiles:
            if not (tile in cached and receive(tile, await self._as_tensor(cached.pop(tile)))):
                by_encoder.setdefault(request.encoders.get(tile, ""), []).append(tile)
        if "" in by_encoder:
            raise EncoderLost("", "no encoder is ready")
        unanswered, need_pixels = set(by_encoder), set()

        async def fetch_from(url: str) -> None:
            try:
                async with aclosing(self._frames(request, url, by_encoder[url])) as frames:
                    need_pixels.update((await anext(frames)).needs_pixels)
                    unanswered.remove(url)
                    if need_pixels and not unanswered:
                        ask_for_pixels([tile for tile in tiles if tile in need_pixels])
                    async for frame in frames:
                        if frame.tile and not receive(frame.tile, await self._as_tensor(frame.data)):
                            raise Unprocessable("A tile's embeddings do not fill its placeholders.")
            except ReplicaLost as error:
                raise EncoderLost(url, error) from error

        await together(map(fetch_from, by_encoder))

    def _frames(
        self, request: GenerateRequest, url: str, tiles: list[str]
    ) -> AsyncGenerator[EmbeddingsFrame, None]:
        keys, headers = TileKeys(tiles, request.tenant), self.headers | onward_headers()
        if self.local_encoder:
            return self.local_encoder.embeddings(keys)
        return download_embeddings(url, keys, headers, request.encoder_seconds, self._allocate)

    async def _in_redis_loop(self, call: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.redis_loop))

    async def _as_tensor(self, data: Tensor | bytes) -> Tensor:
        """A download is already in the right memory. Bytes from Redis or a local encoder are copied there."""

        def copy(source: bytes) -> Tensor:
            buffer = self._allocate(len(source))
            buffer.numpy()[:] = np.frombuffer(source, np.uint8)
            return buffer

        return data if isinstance(data, Tensor) else await asyncio.to_thread(copy, data)

    def _allocate(self, size: int) -> Tensor:
        if self.backend.device.type == "cuda":
            return self.backend.host_buffer((size,), torch.uint8)
        # Mapped pages go back to the system when they are freed. malloc would keep them for each thread.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8)
