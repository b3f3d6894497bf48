"""The encoder's HTTP service."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response

from chiasm_core.adapters import open_adapters
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.memory import peak_bytes
from chiasm_core.compute.rows import dump_rows
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import RequestError, SetupError, WrongModel
from chiasm_core.families import load_geometry
from chiasm_core.families.geometry import Size
from chiasm_core.http import unless, while_connected
from chiasm_core.keys import adapted_scope, tile_key
from chiasm_core.machine import show_bytes
from chiasm_core.messages import Encode, Tile
from chiasm_core.service import Service
from chiasm_core.settings import EncoderSettings
from chiasm_core.store import MemoryStore, RedisStore
from chiasm_core.watchdog import until_stalled
from chiasm_core.wire import Door, reply
from chiasm_encoder import metrics
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.towers import Encoder, load_encoders
from chiasm_encoder.towers.checks import check_attention, record_and_check

log = logging.getLogger(__name__)


def size_batch(encoder: Encoder, largest: Size, room: int, wanted: int | None) -> int:
    """Runs the largest batch that will be accepted, and returns its number of tiles."""
    blank = Tile(*largest, bytes(largest[0] * largest[1] * 3))
    cost = max(1, peak_bytes(encoder.backend, lambda: encoder([blank])))
    if encoder.backend.triton and encoder.tower.fixed_shape:
        cost *= 2  # graphs keep one batch's memory, and their check runs another beside them
    # One tile's thousand patches already fill a CPU, and a batch would only delay the first answer.
    tiles = wanted or (max(1, min(16, room // cost)) if encoder.backend.device.type == "cuda" else 1)
    if tiles * cost > room:
        raise SetupError(
            f"A batch of {tiles} tiles needs {show_bytes(tiles * cost)}, but {show_bytes(room)} is left "
            "beside the tower's weights. See --max-batch-tiles and --memory-fraction."
        )
    if tiles > 1:
        peak_bytes(encoder.backend, lambda: encoder([blank] * tiles))
    return tiles


def create_app(settings: EncoderSettings) -> FastAPI:
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    geometry = load_geometry(checkpoint, settings.mm_processor_kwargs)
    backend = choose_backend(settings.device, settings.dtype, settings.kernels, settings.threads)
    quantization = settings.quantization if settings.quantize_tower else None
    adapters = [adapter for adapter in open_adapters(settings.lora) if adapter.touches("vision")]
    weights = Weights(checkpoint, "vision", backend, quantization)
    weights.check_fits(int(backend.free_memory() * settings.memory_fraction))
    encoders = load_encoders(weights, geometry, adapters)
    encoder, dtype = encoders[""], weights.precision
    room = int(backend.free_memory() * settings.memory_fraction)
    batch_tiles = size_batch(encoder, geometry.largest_tile, room, settings.max_batch_tiles)
    if backend.triton:
        check_attention(encoder)
        record_and_check(encoder, geometry.largest_tile, batch_tiles)
    log.info("Loaded the tower (%s); %d tiles a batch.", weights, batch_tiles)

    def encode(tiles: Sequence[Tile], adapter: str) -> list[bytes]:
        started = time.perf_counter()
        rows = encoders[adapter](tiles)
        if not all(part.isfinite().all() for part in rows):
            raise OverflowError(f"the tower's output is not finite in {backend.dtype_name}")
        metrics.BUSY.inc(time.perf_counter() - started)
        metrics.BATCHES.inc()
        metrics.ENCODED.inc(len(tiles))
        return [dump_rows(part) for part in rows]

    store = (
        RedisStore(settings.redis_url, settings.cache_seconds)
        if settings.redis_url
        else MemoryStore(settings.cache_bytes, settings.cache_seconds)
    )
    batcher = Batcher(encode, store, batch_tiles, settings.max_queued_tiles)
    metrics.TILES.labels("running").set_function(lambda: batcher.running)
    metrics.TILES.labels("waiting").set_function(lambda: sum(not f.started for f in batcher.flights.values()))

    async def work() -> None:
        stalled = until_stalled(lambda: batcher.running > 0, backend.progress, settings.stall_seconds)
        try:
            await unless(stalled, batcher.run())
        except Exception:
            # A stuck thread cannot be stopped. Leaving sends its callers to another replica.
            log.exception("The tower has stopped working, so this encoder exits.")
            os._exit(1)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(work())
        yield
        worker.cancel()
        await store.close()

    app = Service(settings.model, {"/encode": "embeddings"}, lifespan=lifespan)
    door = Door(app, settings, checkpoint.fingerprint, dtype, filter(None, encoders))

    def check(message: Encode) -> None:
        for key, tile in message.tiles.items():
            if tile is None:
                continue
            if (
                not geometry.accepts((tile.width, tile.height))
                or len(tile.pixels) != tile.width * tile.height * 3
            ):
                raise RequestError(
                    f"The model takes no tile of {tile.width} x {tile.height} in {len(tile.pixels)} bytes."
                )
            if key != tile_key(adapted_scope(message.scope, message.adapter), dtype, tile):
                raise WrongModel(f"A tile's key does not name its pixels in {dtype}.")

    @app.post("/encode")
    async def encode_tiles(request: Request) -> Response:
        async with door.message(request, Encode) as message:
            await asyncio.to_thread(check, message)
            rows = batcher.rows(message.tiles, message.tenant, message.adapter)
            return reply(await while_connected(request.receive, rows))

    return app
