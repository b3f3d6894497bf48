"""Preprocesses images into tiles, and caches each image's manifest: the list of its tiles' keys.

An image is decoded only if its manifest is unknown or an encoder needs its pixels.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from chiasm_core.fairness import MemoryQueue
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.machine import usable_cores
from chiasm_core.protocol.keys import manifest_key, tile_key
from chiasm_core.protocol.messages import Tile
from chiasm_core.settings import Api
from chiasm_core.store import MemoryStore, Store
from chiasm_core.tasks import SingleFlight
from chiasm_gateway import metrics
from chiasm_gateway.fair_semaphore import Caller, current_caller
from chiasm_gateway.media.images.pages import Page, decode
from chiasm_gateway.working_memory import working_memory

MANIFEST_CACHE_BYTES = 32 * 2**20
TILE_COPIES = 4  # of the tiles' bytes that are alive at once while an image is resized and split
UNKNOWN = ""  # in a manifest, stands for the keys of tiles that have yet to be preprocessed

KeyedTiles = list[tuple[str, Tile]]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class PlannedImage:
    """An image that is not yet decoded, and the layout of its tiles. A photo is a file with one page."""

    data: bytes
    file_digest: str
    page: Page
    where: str  # the request field that it came from, for error messages
    layout: Layout
    # For a page that must first be rendered, as a PDF's: gives the image file to decode in place of `data`.
    render: Callable[["PlannedImage"], Awaitable[bytes]] | None = None
    embeddings: Tile | None = None  # the client's own embeddings, which replace all of its tiles

    @property
    def parts(self) -> tuple[str | Layout, ...]:
        """What the chat template gets in place of this image."""
        return (self.layout,)

    @property
    def tile_bytes(self) -> int:
        return 0 if self.embeddings else sum(3 * width * height for width, height in self.layout.tiles)

    def key(self, scope: str, dtype: str) -> str:
        recipe = repr((self.page.index, self.layout.tiles, self.layout.steps))
        return manifest_key(scope, dtype, recipe, self.file_digest)


class DecodePool:
    """The threads and the --decode-bytes in which all of a gateway's models preprocess images."""

    def __init__(self, settings: Api) -> None:
        self.threads = ThreadPoolExecutor(max(2, usable_cores()), "cutting")
        self.memory = MemoryQueue(settings.decode_bytes)

    async def run(self, work: Callable[[], T], memory: int) -> T:
        """Runs `work` in a thread, once `memory` bytes are free in --decode-bytes and the container."""
        tenant, container = current_caller.get(Caller("")).tenant, working_memory()
        container.check_image(memory)
        with ExitStack() as waiting:
            for queue in (self.memory, container.total):
                waiting.callback(queue.shrink, await queue.acquire(memory, tenant), 0)
            reserved = waiting.pop_all()
        # The memory is in use until the thread is done, even if nobody is waiting for it any more.
        loop, job = asyncio.get_running_loop(), self.threads.submit(work)
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(reserved.close))
        return await asyncio.wrap_future(job)


class Preprocessor:
    def __init__(self, geometry: Geometry, settings: Api, shared: Store | None, pool: DecodePool) -> None:
        self.geometry = geometry
        self.local = MemoryStore(MANIFEST_CACHE_BYTES, settings.cache_seconds)
        self.shared = shared
        self.pool = pool
        self.in_flight: SingleFlight[str, KeyedTiles] = SingleFlight()

    async def manifest(self, scope: str, dtype: str, image: PlannedImage) -> list[str]:
        """The image's tile keys if any gateway has preprocessed it before, and otherwise [UNKNOWN]."""
        key = image.key(scope, dtype)
        found = await (self.local.get([key]) if key in self.in_flight else self.load_manifests([key]))
        return json.loads(found[key]) if found else [UNKNOWN]

    async def load_manifests(self, keys: Collection[str]) -> dict[str, bytes]:
        """Manifests as JSON, from this gateway's cache or else from Redis."""
        found = await self.local.get(keys)
        if self.shared and (missing := [key for key in keys if key not in found]):
            await self.local.put(shared := await self.shared.get(missing))
            found |= shared | await self.local.get(missing)  # another request may have saved one meanwhile
        return found

    async def save_manifests(self, images: Mapping[str, KeyedTiles]) -> None:
        manifests = {name: json.dumps([key for key, _ in tiles]).encode() for name, tiles in images.items()}
        await self.local.put(manifests)
        if self.shared:
            await self.shared.put(manifests)

    async def preprocess(self, scope: str, dtype: str, image: PlannedImage) -> KeyedTiles:
        """Decodes, resizes and splits the image. Concurrent requests for the same image share the work."""
        if image.embeddings:
            return [(await asyncio.to_thread(tile_key, scope, dtype, image.embeddings), image.embeddings)]
        return await self.in_flight.run(
            image.key(scope, dtype), lambda: self._preprocess(scope, dtype, image)
        )

    async def _preprocess(self, scope: str, dtype: str, image: PlannedImage) -> KeyedTiles:
        def work() -> KeyedTiles:
            parts = self.geometry.cut(decode(data, image.page, image.where), image.layout)
            tiles = [Tile(*part.size, part.tobytes()) for part in parts]
            return [(tile_key(scope, dtype, tile), tile) for tile in tiles]

        data = await image.render(image) if image.render else image.data  # before it holds any memory
        tiles = await self.pool.run(work, image.page.memory + TILE_COPIES * image.tile_bytes)
        metrics.DECODED.inc()
        await self.save_manifests({image.key(scope, dtype): tiles})
        return tiles
