"""The encoder's HTTP service. Gateways bring it pixels, and decoders fetch the rows."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

import torch
from fastapi import FastAPI, Request, Response

from chiasm_core.budget import with_queues_for
from chiasm_core.compute.embedding_bytes import dump_embeddings
from chiasm_core.errors import RequestError, WrongModel
from chiasm_core.machine import free_host_memory
from chiasm_core.protocol.keys import adapted_scope, tile_key
from chiasm_core.protocol.messages import EncodeRequest, Tile, TileKeys
from chiasm_core.settings import EncoderSettings
from chiasm_core.store import MemoryStore, RedisStore
from chiasm_core.tasks import unless, until_stalled
from chiasm_core.web.http import Stream, while_connected
from chiasm_core.web.service import Service
from chiasm_core.web.wire import Endpoint, reply
from chiasm_encoder import metrics
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.delivery import stream_rows
from chiasm_encoder.loading import Towers, load_towers
from chiasm_encoder.passes import Passes

log = logging.getLogger(__name__)

QUEUED_BATCHES = 128  # that a GPU's queue makes room for


def check_tiles(towers: Towers, message: EncodeRequest) -> None:
    scope = adapted_scope(message.scope, message.adapter)
    for key, tile in message.tiles.items():
        size = tile.width, tile.height
        is_whole = len(tile.pixels) == tile.width * tile.height * (
            4 if tile.is_embeddings else 3 * tile.frames
        )
        is_whole &= tile.frames in (
            1,
            getattr(towers.checkpoint.config.vision_config, "temporal_patch_size", 1),
        )
        if not is_whole or not (tile.pixels if tile.is_embeddings else towers.geometry.accepts(size)):
            raise RequestError(
                f"The model takes no tile of {tile.width} x {tile.height} in {len(tile.pixels)} bytes."
            )
        if key != tile_key(scope, towers.precision, tile):
            raise WrongModel(f"A tile's key does not name its pixels in {towers.precision}.")


def callers_rows(towers: Towers, tile: Tile) -> bytes:
    rows = torch.frombuffer(bytearray(tile.pixels), dtype=torch.float32).view(tile.height, tile.width)
    return dump_embeddings(rows.to(towers.backend.dtype))


def leave() -> None:
    """That sends the tiles elsewhere."""
    os._exit(1)


def create_app(settings: EncoderSettings, give_up: Callable[[], None] = leave) -> FastAPI:
    towers = load_towers(settings)
    if towers.backend.device.type == "cuda":
        settings = with_queues_for(settings, QUEUED_BATCHES * towers.batch.tiles, free_host_memory())
    passes = Passes(towers)
    own_cache = MemoryStore(settings.cache_bytes, settings.cache_seconds)
    store = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else own_cache
    batcher = Batcher(passes, store, towers.batch, settings.max_queued_tiles, passes.at_once)
    metrics.TILES.labels("running").set_function(lambda: batcher.running)
    metrics.TILES.labels("waiting").set_function(lambda: batcher.waiting)

    async def work() -> None:
        stalled = until_stalled(lambda: batcher.running > 0, towers.backend.progress, settings.stall_seconds)
        try:
            await unless(stalled, batcher.run())
        except Exception:
            # Neither a stuck thread nor a lost device can be mended.
            log.exception("The tower has stopped working, so this encoder exits.")
            give_up()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(work())
        yield
        task.cancel()
        for state in ("running", "waiting"):  # or the metrics would keep the towers in memory
            metrics.TILES.labels(state).set_function(lambda: 0)
        await store.close()

    app = Service(settings.model, {"/encode": "embeddings"}, lifespan=lifespan)
    adapters = filter(None, towers.encoders)
    endpoint = Endpoint(app, settings, towers.checkpoint.fingerprint, towers.precision, adapters)

    @app.post("/encode")
    async def encode(request: Request) -> Response:
        async with endpoint.message(request, EncodeRequest) as message:
            await asyncio.to_thread(check_tiles, towers, message)
            pixels = {key: tile for key, tile in message.tiles.items() if not tile.is_embeddings}
            for key in message.tiles.keys() - pixels.keys():
                batcher.give(key, await asyncio.to_thread(callers_rows, towers, message.tiles[key]))
            encoding = batcher.encode(pixels, message.tenant, message.adapter)
            return reply(TileKeys(await while_connected(request.receive, encoding)))

    @app.post("/find")
    async def find(request: Request) -> Response:
        """Which of the tiles this encoder could give rows for, with neither Redis nor more pixels."""

        def has(key: str) -> bool:
            return key in own_cache or (key in batcher.jobs and not batcher.jobs[key].needs_pixels)

        async with endpoint.message(request, TileKeys) as message:
            return reply(TileKeys(list(filter(has, message.keys))))

    @app.post("/embeddings")
    async def rows(request: Request) -> Response:
        async with AsyncExitStack() as held:
            message = await held.enter_async_context(endpoint.message(request, TileKeys))
            jobs = held.enter_context(batcher.claim(message.keys, message.tenant))
            frames = stream_rows(batcher, jobs, settings.send_seconds)
            return Stream(frames, "application/octet-stream", settings.send_seconds, held.pop_all())

    return app
