"""How messages travel over HTTP: the headers of a call, and the framing of streamed replies."""

import asyncio
import http.client
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing, closing, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
import numpy as np

from chiasm_core.errors import ReplicaLost, Unprocessable
from chiasm_core.protocol.messages import PROTOCOL, EmbeddingsFrame, TileKeys

MODEL_HEADER = "x-chiasm-model"
SECRET_HEADER = "x-chiasm-secret"
WRITE_BYTES = 2**19  # the server copies what it sends, which is cheap while that fits a core's cache


def identity(fingerprint: str) -> str:
    return f"{PROTOCOL}/{fingerprint}"


def call_headers(fingerprint: str, secret: str | None) -> dict[str, str]:
    return {MODEL_HEADER: identity(fingerprint), SECRET_HEADER: secret or ""}


def json_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


async def write_embeddings(
    frames: AsyncGenerator[EmbeddingsFrame, None],
) -> AsyncGenerator[bytes | memoryview, None]:
    """The body of a reply to /embeddings: each frame as a line of JSON, followed by its data."""
    try:
        async with aclosing(frames):
            async for frame in frames:
                yield json_line(replace(frame, data=None))
                for start in range(0, frame.size, WRITE_BYTES):
                    yield memoryview(frame.data)[start : start + WRITE_BYTES]
    except Unprocessable as error:
        yield json_line(EmbeddingsFrame(error=str(error)))
    except ReplicaLost:
        return  # the reader notices that tiles are missing


async def download_embeddings(
    url: str,
    tiles: TileKeys,
    headers: Mapping[str, str],
    timeout: float,
    allocate: Callable[[int], Any] = bytearray,
    on_tile: Callable[[str, Any], None] = lambda key, data: None,
) -> AsyncGenerator[EmbeddingsFrame, None]:
    """Calls an encoder's /embeddings, and reads each tile into the byte buffer that `allocate(size)` returns.

    A thread does the reading, since a blocking read copies the data only once and does not hold the GIL.
    That thread also calls `on_tile`. The encoder counts as lost after `timeout` seconds of silence.
    """
    loop, abandoned = asyncio.get_running_loop(), threading.Event()
    received: asyncio.Queue[EmbeddingsFrame | Exception] = asyncio.Queue()

    def read() -> Iterator[EmbeddingsFrame | Exception]:
        address = urlsplit(f"{url}/embeddings")
        connect = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(address.netloc, timeout=timeout)) as connection:
                connection.request("POST", address.path, msgspec.msgpack.encode(tiles), headers)
                for frame in read_embeddings(connection.getresponse(), allocate):
                    if abandoned.is_set():  # noticed at the next frame; heartbeats come four times a second
                        return
                    if frame.tile:
                        on_tile(frame.tile, frame.data)
                    yield frame
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            yield ReplicaLost(str(error) or type(error).__name__)
        except Exception as error:
            yield error

    def forward() -> None:
        with suppress(RuntimeError):  # the event loop has closed
            for item in read():
                loop.call_soon_threadsafe(received.put_nowait, item)

    threading.Thread(target=forward, name="embeddings", daemon=True).start()
    remaining = len(tiles.keys)
    try:
        while remaining:
            if isinstance(frame := await received.get(), Exception):
                raise frame
            remaining -= bool(frame.tile)
            yield frame
    finally:
        abandoned.set()


def read_embeddings(
    response: http.client.HTTPResponse, allocate: Callable[[int], Any]
) -> Iterator[EmbeddingsFrame]:
    """The inverse of `write_embeddings`. It raises at the body's end, which a complete read never reaches."""
    if response.status != 200:
        raise ReplicaLost(f"HTTP {response.status}")
    while line := response.readline():
        frame = msgspec.json.decode(line, type=EmbeddingsFrame)
        if frame.error:
            raise Unprocessable(frame.error)
        if frame.tile:
            frame = replace(frame, data=allocate(frame.size))
            if response.readinto(np.asarray(frame.data).data) < frame.size:
                break
        yield frame
    raise ReplicaLost("its stream broke off")
