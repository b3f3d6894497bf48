"""An encoder and a decoder as objects in the gateway's process, with no HTTP between them."""

import asyncio
import gc
import threading
import weakref

import pytest

from chiasm_core.errors import ReplicaLost
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.keys import tile_key
from chiasm_core.protocol.messages import EncodeRequest, GenerateRequest, SamplingParams, Span, Tile, TileKeys
from chiasm_core.settings import ServeSettings
from chiasm_decoder.server.service import DecoderService
from chiasm_decoder.startup.loading import load_engine
from chiasm_encoder.batcher import Batcher
from chiasm_encoder.loading import load_towers
from chiasm_encoder.service import EncoderService
from chiasm_gateway.clients.connect import local_clients

TILE = Tile(32, 32, bytes(32 * 32 * 3))
KEY = tile_key("scope", "float32", TILE)


def test_local_services_answer_and_free_their_weights_and_threads_when_closed(tiny_model, redis_server):
    settings = ServeSettings(model=str(tiny_model), threads=1, device="cpu", redis_url=redis_server.url)
    request = GenerateRequest(
        "scope", [1] * 20, [Span(1, KEY, 0, 16)], SamplingParams(3), encoders={KEY: "here"}
    )

    async def scenario():
        checkpoint = open_checkpoint(settings)
        towers, engine, tokens = load_towers(settings), load_engine(checkpoint, settings), []
        async with (
            EncoderService(towers, settings) as encoder,
            DecoderService(engine, checkpoint.fingerprint, settings, encoder) as decoder,
            local_clients(settings, encoder, decoder, lambda _: None) as clients,
            decoder.generate(request) as outputs,
        ):
            assert clients.ready_counts() == {"encoder": 1, "decoder": 1}
            async for output in outputs:
                if output.needs_pixels:
                    assert await encoder.encode(EncodeRequest("scope", {KEY: TILE})) == TileKeys([KEY])
                tokens += output.tokens
        assert (len(tokens), output.finish) == (3, "length")
        return weakref.ref(towers), weakref.ref(engine.model)

    threads = set(threading.enumerate())
    weights = asyncio.run(scenario())
    gc.collect()
    assert [reference() for reference in weights] == [None, None]
    assert set(threading.enumerate()) <= threads


def test_a_local_encoder_whose_tower_fails_ends_its_calls_and_reports_itself_lost(tiny_model, monkeypatch):
    async def broken(batcher):
        while not batcher.jobs:
            await asyncio.sleep(0.01)
        raise RuntimeError("The device is lost.")

    async def scenario():
        async with EncoderService(load_towers(settings), settings) as encoder:
            with pytest.raises(ReplicaLost):
                await encoder.encode(EncodeRequest("scope", {KEY: TILE}))
            with pytest.raises(ReplicaLost):
                await encoder.status()

    monkeypatch.setattr(Batcher, "run", broken)
    settings = ServeSettings(model=str(tiny_model), threads=1, device="cpu")
    asyncio.run(scenario())
