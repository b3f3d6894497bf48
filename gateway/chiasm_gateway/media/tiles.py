"""One request's tiles: their keys, the encoder of each, and their pixels if an encoder wants them.

Their rows never come here. A decoder fetches them.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import replace

from chiasm_core.errors import RequestError, Unavailable
from chiasm_core.protocol.keys import adapted_scope
from chiasm_core.protocol.messages import EncodeRequest, Span, Tile
from chiasm_core.tasks import together
from chiasm_core.telemetry import stage
from chiasm_gateway.admission import Ticket
from chiasm_gateway.clients.encoders import Encoders, place
from chiasm_gateway.clients.replicas import Replica
from chiasm_gateway.media.cutting import Cutting, PlannedImage
from chiasm_gateway.media.video.cutting import UNKNOWN, FrameCutting
from chiasm_gateway.media.video.planning import PlannedVideo

IMAGES_AT_ONCE = 2  # so that a request with many does not fill the queue for decoding
MOST_FAILURES = 5


def size_of(tiles: Mapping[str, Tile]) -> int:
    """A caller's own rows were charged for when they were read."""
    return sum(len(tile.pixels) for tile in tiles.values() if not tile.is_embeddings)


class TilesMoved(Exception):
    """The tiles' keys or encoders are not those that the decoder was told, so it must be asked again."""


class RequestTiles:
    def __init__(
        self,
        request: EncodeRequest,
        dtype: str,
        cutting: Cutting,
        frames: FrameCutting,
        encoders: Encoders,
        ticket: Ticket,
    ) -> None:
        self.request = request  # as yet for no tiles
        self.scope = adapted_scope(request.scope, request.adapter)
        self.dtype = dtype
        self.cutting = cutting
        self.frames = frames
        self.encoders = encoders
        self.ticket = ticket
        self.places: list[int] = []
        self.manifests: dict[PlannedImage, list[str]] = {}
        self.pixels: dict[str, Tile] = {}
        self.pixel_bytes = 0
        self.encoded: set[str] = set()  # tiles that the tower ran on for this request
        self.found: dict[str, str] = {}  # tiles in the cache of an encoder that is not their own, and its URL
        self.failed: list[str] = []  # the URLs of encoders that were lost, once for each time
        self.encoding = asyncio.Lock()

    async def find_manifests(self, images: list[PlannedImage], places: list[int]) -> None:
        """`places` are the positions of the prompt's placeholders."""
        cuts = asyncio.Semaphore(IMAGES_AT_ONCE)

        async def find(image: PlannedImage) -> None:
            async with cuts:
                self.manifests[image] = await self._manifest(image)
                async for tiles in self._cut(image, {UNKNOWN}):
                    if self.ticket.has_plenty(size_of(tiles)):  # or else it is cut again when its turn comes
                        self._keep(tiles)

        if len(places) != (rows := sum(piece.count for image in images for piece in image.layout.pieces)):
            raise RequestError(
                f"the prompt has {len(places)} image placeholders for {rows} rows.", "messages"
            )
        self.places = places
        self.manifests = {image: [] for image in images}
        await together(map(find, images))

    def spans(self) -> list[Span]:
        """Gives each run of placeholders its rows."""
        spans, used, bidirectional = [], 0, self.cutting.geometry.bidirectional
        for image, keys in self.manifests.items():
            for piece in image.layout.pieces:
                position, tile = self.places[used], keys[piece.tile]
                rows = piece.first_row, piece.count
                spans.append(
                    Span(position, tile, *rows, bidirectional, piece.grid, piece.time, piece.advance)
                )
                used += piece.count
        return spans

    def placement(self) -> dict[str, str]:
        """Tile → its encoder's URL. With no encoder ready it is empty, and caches may still do."""
        ready = [replica.url for replica in self._ready()] if self.manifests else []
        if not (urls := [url for url in ready if url not in self.failed] or ready):
            return {}
        placed: dict[str, str] = {}
        for manifest in reversed(self.manifests.values()):  # a tile of several images goes with the first
            placed |= place(manifest, urls)
        return placed | {tile: url for tile, url in self.found.items() if url in urls}

    async def encode(self, wanted: list[str], placement: Mapping[str, str]) -> None:
        """Gives the encoders the pixels that they want, and returns when the tiles have rows."""
        with stage("encode"):
            async with self.encoding:  # after a preemption, several choices may want the same
                await self._look_elsewhere(wanted, placement)
                pixels = await self._pixels(wanted)
            shares: dict[str, dict[str, Tile]] = {}
            for key, tile in pixels.items():
                shares.setdefault(placement[key], {})[key] = tile
            results = await together(
                self.encoders.encode(url, replace(self.request, tiles=share)) for url, share in shares.items()
            )
        self.encoded.update(key for fresh in results for key in fresh or ())
        if lost := [url for url, fresh in zip(shares, results, strict=True) if fresh is None]:
            self._count_failures(lost, "it did not answer")
            raise TilesMoved

    async def recover(self, lost_encoder: str, cause: str) -> None:
        """After a decoder has said that it lacks rows. With no `cause`, it had counted on evicted blocks."""
        if lost_encoder:
            self.encoders.report_lost(lost_encoder, cause)
            self._count_failures([lost_encoder], f"a decoder got no rows from it ({cause})")
        elif cause:
            await self.encoders.replicas.wait(self._suits)

    def drop_pixels(self) -> None:
        self.ticket.charge(-self.pixel_bytes)
        self.pixels, self.pixel_bytes = {}, 0

    def _suits(self, replica: Replica) -> bool:
        return replica.offers(self.request.adapter, self.dtype)

    def _ready(self) -> list[Replica]:
        return list(filter(self._suits, self.encoders.replicas.ready()))

    def _count_failures(self, urls: list[str], cause: str) -> None:
        self.failed += urls
        if len(self.failed) >= MOST_FAILURES:
            raise Unavailable(
                f"Encoders failed {len(self.failed)} times while they had this request's images. "
                f"The last time, {cause}."
            )

    async def _look_elsewhere(self, wanted: list[str], placement: Mapping[str, str]) -> None:
        """Where each encoder has its own cache, a tile may be anywhere: its place depends on its image."""
        others = [replica for replica in self._ready() if replica.url not in self.failed]
        if self.encoders.share_a_store or len(others) < 2:
            return
        found = await self.encoders.find([tile for tile in wanted if tile not in self.found], others)
        if moved := {tile: url for tile, url in found.items() if url != placement[tile]}:
            self.found |= moved
            raise TilesMoved

    async def _pixels(self, keys: Collection[str]) -> dict[str, Tile]:
        pixels = dict(self.pixels)  # which another choice's first token may drop meanwhile
        for image in self.manifests:
            async for tiles in self._cut(image, set(keys) - pixels.keys()):
                pixels |= tiles
                self._keep(tiles)
        if not pixels.keys() >= set(keys):
            raise TilesMoved
        return {key: pixels[key] for key in keys}

    async def _manifest(self, image: PlannedImage) -> list[str]:
        if isinstance(image, PlannedVideo):
            return await self.frames.manifest(self.scope, self.dtype, image)
        return await self.cutting.manifest(self.scope, self.dtype, image) or [UNKNOWN]

    async def _cut(self, image: PlannedImage, keys: set[str]) -> AsyncIterator[dict[str, Tile]]:
        """Cuts the image, or those frames of a video, that have any of these keys, and sets the manifest.

        Another version of a decoder may have made the known one, from slightly other pixels.
        """
        manifest = self.manifests[image]
        if isinstance(image, PlannedVideo):
            groups = [group for group in image.groups if any(manifest[tile] in keys for tile in group.tiles)]
            async for group, cut in self.frames.cut(self.scope, self.dtype, image, groups):
                manifest[group.tiles.start : group.tiles.stop] = [key for key, _ in cut]
                yield dict(cut)
        elif not keys.isdisjoint(manifest):
            cut = await self.cutting.cut(self.scope, self.dtype, image)
            self.manifests[image] = [key for key, _ in cut]
            yield dict(cut)

    def _keep(self, tiles: Mapping[str, Tile]) -> None:
        new = {key: tile for key, tile in tiles.items() if key not in self.pixels}
        self.ticket.charge(size_of(new))
        self.pixel_bytes += size_of(new)
        self.pixels |= new
