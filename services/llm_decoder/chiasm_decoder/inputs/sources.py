"""Fetches tiles' embeddings from Redis or the encoders, into host memory that the device can copy from."""

import asyncio
import mmap
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.errors import ReplicaLost, Unprocessable
from chiasm_core.protocol.messages import GenerateRequest, TileKeys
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
        """Passes each tile to `receive` as it arrives, on another thread than the event loop's."""
        if self.redis and tiles:
            cached = await self._in_redis_loop(self.redis.get(tiles))
            tiles = await asyncio.to_thread(self._receive_cached, tiles, cached, receive)
        by_encoder: dict[str, list[str]] = {}
        for tile in tiles:
            by_encoder.setdefault(request.encoders.get(tile, ""), []).append(tile)
        if "" in by_encoder:
            raise EncoderLost("", "no encoder is ready")
        unanswered, need_pixels = set(by_encoder), set[str]()

        def on_tile(tile: str, data: Tensor | bytes) -> None:
            if not receive(tile, data if isinstance(data, Tensor) else self._copy(data)):
                raise Unprocessable("A tile's embeddings do not fill its placeholders.")

        async def fetch_from(url: str) -> None:
            keys = TileKeys(by_encoder[url], request.tenant, request.priority)
            headers = self.headers | onward_headers()
            if self.local_encoder:
                frames = self.local_encoder.embeddings(keys)
            else:
                frames = download_embeddings(
                    url, keys, headers, request.encoder_seconds, self._allocate, on_tile
                )
            try:
                async with aclosing(frames):
                    need_pixels.update((await anext(frames)).needs_pixels)
                    unanswered.remove(url)
                    if need_pixels and not unanswered:  # one message for all the encoders
                        ask_for_pixels([tile for tile in tiles if tile in need_pixels])
                    async for frame in frames:
                        if frame.tile and self.local_encoder:
                            await asyncio.to_thread(on_tile, frame.tile, frame.data)
            except ReplicaLost as error:
                raise EncoderLost(url, error) from error

        await together(map(fetch_from, by_encoder))

    async def _in_redis_loop(self, call: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self.redis_loop))

    def _receive_cached(self, tiles: list[str], cached: dict[str, bytes], receive: Receive) -> list[str]:
        """Returns the tiles that are not in `cached`, or not valid there."""
        return [t for t in tiles if not (t in cached and receive(t, self._copy(cached.pop(t))))]

    def _copy(self, data: bytes) -> Tensor:
        buffer = self._allocate(len(data))
        buffer.numpy()[:] = np.frombuffer(data, np.uint8)
        return buffer

    def _allocate(self, size: int) -> Tensor:
        if self.backend.device.type == "cuda":
            return self.backend.host_buffer((size,), torch.uint8)
        # Mapped pages go back to the system when they are freed. malloc would keep them for each thread.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8)
