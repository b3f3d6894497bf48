"""Background tiles give way to live ones, even in the middle of a forward pass."""

import asyncio
import threading

import pytest

from chiasm_core.errors import Overloaded
from chiasm_core.protocol.keys import tile_key
from chiasm_core.protocol.messages import EncodeRequest, Priority, Tile, TileKeys
from chiasm_core.settings import EncoderSettings
from chiasm_encoder.loading import load_towers
from chiasm_encoder.passes import Passes
from chiasm_encoder.service import EncoderService
from chiasm_gateway.live_requests import LiveRequests
from tests.encoder.test_batcher import Bench, in_a_loop, settle
from tests.support.requests import noise


@in_a_loop
async def test_live_tiles_overtake_background_ones_which_fill_only_half_of_the_queue():
    bench = Bench(max_tiles=8)

    def in_background(names):
        tiles = {name: Tile(1, 1, name.encode()) for name in names}
        return asyncio.create_task(bench.batcher.encode(tiles, priority=Priority.BATCH))

    background = in_background("abcd")
    await settle()
    with pytest.raises(Overloaded):
        await in_background("e")
    live = [await bench.ask("x"), await bench.ask("yz")]
    bench.go.set()
    await asyncio.gather(background, *live)
    assert bench.batches == list("axyzbcd")


@pytest.mark.parametrize("live_wants_it", [False, True])
def test_a_background_pass_pauses_for_a_live_request_and_gives_the_same_embeddings(
    tiny_model, monkeypatch, live_wants_it
):
    settings = EncoderSettings(model=str(tiny_model), device="cpu", threads=1)
    towers = load_towers(settings)
    [size] = towers.geometry.plan((40, 40), "low", None).tiles
    tiles = [Tile(*size, noise(*size, seed).tobytes()) for seed in range(2)]
    expected = [Passes(towers)([tile], "")[0] for tile in tiles]
    keys = [tile_key("", towers.precision, tile) for tile in tiles]
    heartbeat, midway, go_on = towers.backend.heartbeat, threading.Event(), threading.Event()
    beat, stop_at = heartbeat.beat, heartbeat.count + 6

    def slow_beat():
        if heartbeat.count == stop_at and not midway.is_set():
            midway.set()
            go_on.wait(30)
        beat()

    monkeypatch.setattr(heartbeat, "beat", slow_beat)

    async def run():
        async with EncoderService(towers, settings) as encoder:
            live = LiveRequests()

            def encode(index, priority):
                return encoder.encode(EncodeRequest("", {keys[index]: tiles[index]}, priority=priority))

            with live.background_call(encoder):
                background = asyncio.create_task(encode(0, Priority.BATCH))
                assert await asyncio.to_thread(midway.wait, 30)
                with live.waiting():
                    await settle()
                    go_on.set()
                    await encode(1, Priority.LIVE)
                    assert not background.done() and not encoder.batcher.is_busy
                    if live_wants_it:
                        await encode(0, Priority.LIVE)
                await background
            return [frame.data async for frame in encoder.embeddings(TileKeys(keys)) if frame.tile]

    assert asyncio.run(asyncio.wait_for(run(), 60)) == expected
