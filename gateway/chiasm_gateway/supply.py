"""One request's tiles: their keys first, their pixels and rows only if a decoder asks."""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from chiasm_core.keys import adapted_scope
from chiasm_core.messages import Encode, Tile
from chiasm_core.telemetry import stage
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.gate import Ticket
from chiasm_gateway.images.cutting import Cutting, Picture
from chiasm_gateway.tasks import together

PICTURES_AT_ONCE = 2  # so that a request with many does not fill the queue for decoding


class Supply:
    def __init__(
        self, request: Encode, dtype: str, cutting: Cutting, encoders: Encoders, ticket: Ticket
    ) -> None:
        self.request = request  # as yet for no tiles
        self.scope = adapted_scope(request.scope, request.adapter)
        self.dtype = dtype
        self.cutting = cutting
        self.encoders = encoders
        self.draw = ticket.draw
        self.manifests: dict[Picture, list[str]] = {}
        self.pixels: dict[str, Tile] = {}
        self.rows: dict[str, bytes] = {}
        self.encoded: set[str] = set()  # tiles that the tower ran on for this request
        self.pixel_bytes = 0
        self.cuts = asyncio.Semaphore(PICTURES_AT_ONCE)
        self.fetching = asyncio.Lock()  # the request's choices ask for the same tiles

    async def find_manifests(self, pictures: list[Picture]) -> None:
        async def find(picture: Picture) -> None:
            async with self.cuts:
                known = await self.cutting.manifest(self.scope, self.dtype, picture)
                self.manifests[picture] = known or await self._cut(picture)

        self.manifests = {picture: [] for picture in pictures}
        await together(map(find, pictures))

    async def fetch(self, tiles: Collection[str]) -> None:
        """Adds the rows of `tiles` to `rows`."""
        async with self.fetching:
            if not (wanted := {key: self.pixels.get(key) for key in tiles if key not in self.rows}):
                return
            request, manifests = replace(self.request, tiles=wanted), list(self.manifests.values())
            with stage("encode"):
                encoded = await self.encoders.encode(request, self.dtype, manifests, self._pixels)
            self.drop_pixels()
            self.draw(sum(map(len, encoded.rows.values())))
            self.rows |= encoded.rows
            self.encoded.update(encoded.fresh)

    def drop_pixels(self) -> None:
        self.draw(-self.pixel_bytes)
        self.pixels, self.pixel_bytes = {}, 0

    async def _pixels(self, keys: Collection[str]) -> dict[str, Tile]:
        pixels = dict(self.pixels)  # which another choice's first token may drop meanwhile
        for picture, manifest in self.manifests.items():
            if any(key in keys and key not in pixels for key in manifest):
                await self._cut(picture)
                pixels |= self.pixels
        return {key: pixels[key] for key in keys}

    async def _cut(self, picture: Picture) -> list[str]:
        self.draw(picture.tile_bytes)
        self.pixel_bytes += picture.tile_bytes
        cut = await self.cutting.cut(self.scope, self.dtype, picture)
        self.pixels.update(cut)
        return [key for key, _ in cut]
