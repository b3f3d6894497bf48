"""Fetches tiles' rows into the gateway, which only /v1/encode does."""

import asyncio

import msgspec

from chiasm_core.errors import Unprocessable
from chiasm_core.protocol.messages import EmbeddingsFrame, TileKeys
from chiasm_core.tasks import together
from chiasm_gateway.clients.replicas import Lost
from chiasm_gateway.media.tiles import RequestTiles, TilesMoved


async def fetch_rows(tiles: RequestTiles) -> dict[str, bytes]:
    """Each tile's rows as the store holds them. Like a decoder's, this outlives the loss of an encoder."""
    rows: dict[str, bytes] = {}
    while missing := {key for keys in tiles.manifests.values() for key in keys} - rows.keys():
        if not (placement := tiles.placement()):
            await tiles.recover("", "no encoder is ready")
            continue
        shares: dict[str, list[str]] = {}
        for key in sorted(missing):
            shares.setdefault(placement[key], []).append(key)
        try:
            await together(download(tiles, url, keys, rows) for url, keys in shares.items())
        except TilesMoved:
            continue
    return rows


async def download(tiles: RequestTiles, url: str, keys: list[str], rows: dict[str, bytes]) -> None:
    if not (replica := tiles.encoders.replicas.known.get(url)):
        raise TilesMoved
    try:
        async with replica.call("/embeddings", TileKeys(keys, tiles.request.tenant)) as response:
            while not rows.keys() >= set(keys):
                frame = msgspec.json.decode(await response.content.readline(), type=EmbeddingsFrame)
                if frame.error:
                    raise Unprocessable(frame.error)
                if frame.needs_pixels:
                    await tiles.encode(frame.needs_pixels, dict.fromkeys(keys, url))
                if frame.tile:
                    rows[frame.tile] = await response.content.readexactly(frame.size)
    except (Lost, asyncio.IncompleteReadError):
        await tiles.recover(url, "its stream broke off")
        raise TilesMoved from None
