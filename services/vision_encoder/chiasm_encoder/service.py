"""The encoder as a plain object: gateways bring it pixels, and decoders fetch the embeddings."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from typing import Self

import torch
from prometheus_client import Gauge

from chiasm_core.budget import with_queues_for
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.compute.embedding_bytes import dump_embeddings
from chiasm_core.errors import ReplicaLost, RequestError, WrongModel
from chiasm_core.live_adapters import LiveAdapters
from chiasm_core.machine import free_host_memory
from chiasm_core.protocol.keys import adapted_scope, tile_key
from chiasm_core.protocol.messages import (
    EmbeddingsFrame,
    EncodeRequest,
    LoadAdapter,
    ReplicaStatus,
    Tile,
    TileKeys,
)
from chiasm_core.settings import EncoderSettings
from chiasm_core.store import MemoryStore, RedisStore
from chiasm_core.tasks import unless, until_stalled
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.loading import Towers
from chiasm_encoder.passes import Passes

log = logging.getLogger(__name__)

QUEUED_BATCHES = 128  # the default size of the queue on a GPU
HEARTBEAT_SECONDS = 0.25
TILES = Gauge("chiasm_encoder_tiles", "Tiles waiting for the vision tower, or running in it.", ["state"])


class EncoderService:
    """Implements EncoderApi inside `async with`. Calls `on_failure` if its tower stalls or its GPU fails."""

    def __init__(
        self, towers: Towers, settings: EncoderSettings, on_failure: Callable[[], None] = lambda: None
    ) -> None:
        if towers.backend.device.type == "cuda":
            settings = with_queues_for(settings, QUEUED_BATCHES * towers.batch.tiles, free_host_memory())
        self.towers = towers
        self.settings = settings
        self.on_failure = on_failure
        adapters = list(filter(None, towers.encoders))
        self.info = ReplicaStatus(towers.checkpoint.fingerprint, towers.precision, adapters)
        self.adapters = LiveAdapters(settings, self.info, self._fill_slot)
        self.cache = MemoryStore(settings.cache_bytes, settings.cache_seconds)
        store = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else self.cache
        passes = Passes(towers)
        pausable = None if passes.downloads else passes.run_pausable  # a GPU's passes are short
        self.batcher = Batcher(
            passes, store, towers.batch, settings.max_queued_tiles, passes.at_once, pausable
        )

    async def __aenter__(self) -> Self:
        self.task = asyncio.create_task(self._run())
        TILES.labels("running").set_function(lambda: self.batcher.running)
        TILES.labels("waiting").set_function(lambda: self.batcher.waiting)
        return self

    async def __aexit__(self, *_: object) -> None:
        has_failed = self.task.done()
        self.task.cancel()
        self.batcher.background_may_run.set()
        TILES.clear()  # or the gauges' functions would keep the weights in memory
        await self.batcher.store.close()
        await asyncio.to_thread(self.batcher.threads.shutdown, wait=not has_failed)  # a failed one may hang

    async def status(self) -> ReplicaStatus:
        self._check_running()
        return self.info

    async def encode(self, request: EncodeRequest) -> TileKeys:
        await asyncio.to_thread(self._validate, request)
        pixels = {key: tile for key, tile in request.tiles.items() if not tile.is_embeddings}
        for key in request.tiles.keys() - pixels.keys():
            self.batcher.add_embeddings(key, await asyncio.to_thread(self._convert, request.tiles[key]))
        self._check_running()
        with self.adapters.using(request.adapter):
            return TileKeys(
                await self.batcher.encode(pixels, request.tenant, request.adapter, request.priority)
            )

    async def load_adapter(self, request: LoadAdapter) -> ReplicaStatus:
        return await self.adapters.load(request)

    async def _fill_slot(self, _: int, adapter: Adapter) -> None:
        encoders = self.towers.encoders
        for evicted in encoders.keys() - {"", *self.info.adapters}:
            del encoders[evicted]
        encoders[adapter.fingerprint] = await asyncio.to_thread(encoders[""].adapted, adapter)

    async def find(self, tiles: TileKeys) -> TileKeys:
        in_flight = {key for key, job in self.batcher.jobs.items() if not job.needs_pixels}
        return TileKeys([key for key in tiles.keys if key in self.cache or key in in_flight])

    async def pause(self, nothing: TileKeys) -> TileKeys:
        with self.batcher.claim([]):  # background tiles wait for any live call
            await asyncio.sleep(self.settings.send_seconds)
        return nothing

    async def embeddings(self, tiles: TileKeys) -> AsyncGenerator[EmbeddingsFrame, None]:
        """Streams first the keys that need pixels, and then each tile's embeddings once they are ready.

        The pixels come in a separate call, to `encode`. If they have not come after --send-seconds, the
        stream fails, so that the gateway starts again.
        """
        self._check_running()
        with self.batcher.claim(tiles.keys, tiles.tenant, priority=tiles.priority) as jobs:
            for job in jobs:
                await job.looked_up.wait()
            yield EmbeddingsFrame(needs_pixels=[job.key for job in jobs if job.needs_pixels])
            for job in jobs:
                deadline = time.monotonic() + self.settings.send_seconds
                while not await job.is_done_within(HEARTBEAT_SECONDS):
                    if job.needs_pixels:
                        if time.monotonic() > deadline:
                            raise ReplicaLost("a tile's pixels did not arrive")
                        # Behind a load balancer, another encoder may have got the pixels and filled Redis.
                        await self.batcher.look_up({job.key: job})
                    yield EmbeddingsFrame()
                data = await job.embeddings()
                yield EmbeddingsFrame(tile=job.key, size=len(data), data=data)

    async def _run(self) -> None:
        progress, seconds = self.towers.backend.progress, self.settings.stall_seconds
        try:
            await unless(until_stalled(lambda: self.batcher.is_busy, progress, seconds), self.batcher.run())
        except Exception:  # neither a stuck thread nor a lost device can be recovered
            log.exception("The vision tower has stopped working.")
            self.on_failure()
            self.batcher.fail_all(ReplicaLost("its vision tower has stopped working"))

    def _check_running(self) -> None:
        if self.task.done():
            raise ReplicaLost("its vision tower has stopped working")

    def _validate(self, request: EncodeRequest) -> None:
        towers, scope = self.towers, adapted_scope(request.scope, request.adapter)
        video_frames = getattr(towers.checkpoint.config.vision_config, "temporal_patch_size", 1)
        for key, tile in request.tiles.items():
            size = tile.width * tile.height * (4 if tile.is_embeddings else 3 * tile.frames)
            is_accepted = size if tile.is_embeddings else towers.geometry.accepts((tile.width, tile.height))
            if not is_accepted or len(tile.pixels) != size or tile.frames not in (1, video_frames):
                raise RequestError(
                    f"The model takes no tile of {tile.width} x {tile.height} in {len(tile.pixels)} bytes."
                )
            if key != tile_key(scope, towers.precision, tile):
                raise WrongModel(f"A tile's key does not name its pixels in {towers.precision}.")

    def _convert(self, tile: Tile) -> bytes:
        """A client's own float32 embeddings, in the tower's dtype and the store's format."""
        embeddings = torch.frombuffer(bytearray(tile.pixels), dtype=torch.float32).view(tile.height, -1)
        return dump_embeddings(embeddings.to(self.towers.backend.dtype))
