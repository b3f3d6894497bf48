"""The encoder's HTTP app."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from chiasm_core.protocol.messages import EncodeRequest, LoadAdapter, TileKeys
from chiasm_core.protocol.wire import write_embeddings
from chiasm_core.settings import EncoderSettings
from chiasm_core.web.replica_app import ReplicaApp
from chiasm_encoder.loading import load_towers
from chiasm_encoder.service import EncoderService


def create_app(settings: EncoderSettings) -> ReplicaApp:
    """The process exits if its tower fails, so that it is replaced and its tiles go to another encoder."""
    encoder = EncoderService(load_towers(settings), settings, on_failure=lambda: os._exit(1))

    @asynccontextmanager
    async def lifespan(_: ReplicaApp) -> AsyncIterator[None]:
        async with encoder:
            yield

    app = ReplicaApp(encoder.settings, encoder.info, {"/encode": "embeddings"}, lifespan=lifespan)
    app.add_call("/encode", EncodeRequest, encoder.encode)
    app.add_call("/load_adapter", LoadAdapter, encoder.load_adapter)
    app.add_call("/find", TileKeys, encoder.find)
    app.add_call("/pause", TileKeys, encoder.pause)
    app.add_stream(
        "/embeddings", TileKeys, lambda tiles: nullcontext(write_embeddings(encoder.embeddings(tiles)))
    )
    return app
