"""Fetches tiles' embeddings into the gateway."""

from typing import Any

from chiasm_gateway.clients.dispatcher import TileDispatcher


async def fetch_rows(tiles: Any) -> dict[str, bytes]:
    return await TileDispatcher(tiles, tiles.encoders).fetch_embeddings()
