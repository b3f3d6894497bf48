"""Reads rows from Redis and from encoders, on threads of their own and into the memory that keeps them."""

import asyncio
import http.client
import io
import mmap
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from urllib.parse import urlsplit

import msgspec
import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.errors import Unprocessable
from chiasm_core.protocol.messages import EmbeddingsFrame, TileKeys
from chiasm_core.store import RedisStore

Receive = Callable[[str, Tensor], bool]  # (tile, its bytes) → whether they were the rows that are needed
# (URL, body, headers, seconds of silence) → the answer's body
Post = Callable[[str, bytes, Mapping[str, str], float], AbstractContextManager[io.BufferedIOBase]]


class EncoderLost(Exception):
    def __init__(self, url: str, cause: object) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.url = url


def new_buffer(backend: Backend, size: int) -> Tensor:
    if backend.device.type == "cuda":
        return backend.host_buffer((size,), torch.uint8)
    # Pages of its own go back to the system when it is freed. malloc would keep them for each thread.
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class RedisReader:
    """Redis's client needs an event loop, and the server's has tokens to send."""

    def __init__(self, store: RedisStore, backend: Backend) -> None:
        self.store = store
        self.backend = backend
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, name="redis", daemon=True).start()

    async def read(self, tiles: list[str], receive: Receive) -> list[str]:
        """Returns the tiles that it lacks."""
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._read(tiles, receive), self.loop)
        )

    async def _read(self, tiles: list[str], receive: Receive) -> list[str]:
        found = await self.store.get(tiles)
        return [tile for tile in tiles if not (tile in found and receive(tile, self._copy(found.pop(tile))))]

    def _copy(self, entry: bytes) -> Tensor:
        data = new_buffer(self.backend, len(entry))
        data.numpy()[:] = np.frombuffer(entry, np.uint8)
        return data


@contextmanager
def over_tcp(
    url: str, body: bytes, headers: Mapping[str, str], seconds: float
) -> Iterator[io.BufferedIOBase]:
    address = urlsplit(url)
    connect = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    with closing(connect(address.netloc, timeout=seconds)) as connection:
        connection.request("POST", address.path, body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"HTTP {response.status}")
        yield response


class Download:
    """One call for rows to one encoder. A blocking read copies them once, and does not hold the GIL."""

    def __init__(
        self,
        url: str,
        tiles: TileKeys,
        headers: Mapping[str, str],
        seconds: float,
        backend: Backend,
        receive: Receive,
        post: Post,
    ) -> None:
        self.url = url
        self.tiles = tiles
        self.headers = headers
        self.seconds = seconds
        self.backend = backend
        self.receive = receive
        self.post = post
        self.abandoned = False  # noticed at the next frame, which is never far off
        self.wanted: Future[list[str]] = Future()  # the tiles that the encoder has no pixels for
        self.done: Future[None] = Future()
        for future in (self.wanted, self.done):
            future.set_running_or_notify_cancel()  # so that a waiter that leaves cannot cancel it
        threading.Thread(target=self._run, name="rows", daemon=True).start()

    def _run(self) -> None:
        try:
            self._download()
        except Exception as error:
            broken = isinstance(error, OSError | http.client.HTTPException | msgspec.DecodeError)
            self.done.set_exception(EncoderLost(self.url, error) if broken else error)
        else:
            self.done.set_result(None)
        if not self.wanted.done():
            self.wanted.set_result([])

    def _download(self) -> None:
        body = msgspec.msgpack.encode(self.tiles)
        with self.post(f"{self.url}/embeddings", body, self.headers, self.seconds) as response:
            frames = read_frames(response)
            self.wanted.set_result(next(frames).needs_pixels)
            left = len(self.tiles.keys)
            while left and not self.abandoned:
                if (frame := next(frames)).tile:
                    self._take(frame, response)
                    left -= 1

    def _take(self, frame: EmbeddingsFrame, response: io.BufferedIOBase) -> None:
        if frame.error:
            raise Unprocessable(frame.error)
        data = new_buffer(self.backend, frame.size)
        if response.readinto(data.numpy().data) < frame.size:
            raise EncoderLost(self.url, "its stream broke off")
        if not self.receive(frame.tile, data):
            raise Unprocessable("A tile's rows do not fill its spans.")


def read_frames(response: io.BufferedIOBase) -> Iterator[EmbeddingsFrame]:
    while line := response.readline():
        yield msgspec.json.decode(line, type=EmbeddingsFrame)
    raise ConnectionError("its stream broke off")
