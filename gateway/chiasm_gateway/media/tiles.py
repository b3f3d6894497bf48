"""One request's tiles: their keys, their spans in the prompt, and the pixels that encoders may need."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from chiasm_core.errors import Overloaded, RequestError
from chiasm_core.protocol.keys import adapted_scope
from chiasm_core.protocol.messages import EncodeRequest, Span, Tile
from chiasm_core.tasks import together
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.media.preprocessing import UNKNOWN, PlannedImage, Preprocessor
from chiasm_gateway.media.video.planning import PlannedVideo
from chiasm_gateway.media.video.preprocessing import FramePreprocessor

IMAGES_AT_ONCE = 2  # so that a request with many does not fill the queue for preprocessing


def size_of(tiles: Mapping[str, Tile]) -> int:
    """The bytes to charge for. A client's own embeddings were charged when they were read."""
    return sum(len(tile.pixels) for tile in tiles.values() if not tile.is_embeddings)


class RequestTiles:
    def __init__(
        self,
        request: EncodeRequest,
        dtype: str,
        preprocessor: Preprocessor,
        frames: FramePreprocessor,
        ctx: RequestContext,
    ) -> None:
        self.request = request  # the template of its calls to encoders, with no tiles
        self.scope = adapted_scope(request.scope, request.adapter)
        self.dtype = dtype  # the encoders' precision, which is part of each tile's key
        self.preprocessor = preprocessor
        self.frames = frames
        self.ctx = ctx
        self.positions: list[int] = []
        self.manifests: dict[PlannedImage, list[str]] = {}  # the keys of each image's tiles
        self.kept: dict[str, Tile] = {}  # pixels, charged to the request until its first token
        self.encoded: set[str] = set()  # tiles that the tower ran on for this request
        self.preprocessing = asyncio.Lock()  # after a preemption, several choices may want the same pixels

    async def find_manifests(self, images: list[PlannedImage], positions: list[int]) -> None:
        """Fills `manifests`, from the cache for a known image and by preprocessing a new one.

        `positions` are the indices of the prompt's placeholder tokens.
        """
        slots = asyncio.Semaphore(IMAGES_AT_ONCE)

        async def find(image: PlannedImage) -> None:
            async with slots, self.ctx.live.background_turn() if self.ctx.priority else nullcontext():
                if isinstance(image, PlannedVideo):
                    self.manifests[image] = await self.frames.manifest(self.scope, self.dtype, image)
                else:
                    self.manifests[image] = await self.preprocessor.manifest(self.scope, self.dtype, image)
                async for tiles in self._preprocess(image, {UNKNOWN}):
                    if self.ctx.can_spare(size_of(tiles)):  # or it is preprocessed again when needed
                        self._keep(tiles)

        count = sum(piece.count for image in images for piece in image.layout.pieces)
        if len(positions) != count:
            raise RequestError(
                f"the prompt has {len(positions)} image placeholders for {count} embeddings.", "messages"
            )
        self.positions = positions
        self.manifests = {image: [] for image in images}
        await together(map(find, images))

    def spans(self) -> list[Span]:
        """Maps each run of placeholders to the embeddings that replace it."""
        spans, used, bidirectional = [], 0, self.preprocessor.geometry.bidirectional
        for image, keys in self.manifests.items():
            for piece in image.layout.pieces:
                source = keys[piece.tile], piece.first_row, piece.count
                spans.append(
                    Span(self.positions[used], *source, bidirectional, piece.grid, piece.time, piece.advance)
                )
                used += piece.count
        return spans

    @asynccontextmanager
    async def pixels(self, keys: Collection[str], may_wait: bool) -> AsyncIterator[dict[str, Tile]]:
        """These tiles' pixels. A key is left out if preprocessing its image again gave other keys.

        If they do not fit in --max-queued-bytes, it raises Overloaded or, with `may_wait`, queues for the
        budget's overdraft. It never waits for room, since the requests that hold it may be waiting too.
        """
        async with AsyncExitStack() as held:
            async with self.preprocessing:
                try:
                    pixels = await self._gather(keys, keep=True)
                except Overloaded:
                    if not may_wait:
                        raise
                    pixels = None
                if pixels is None:  # outside the handler, whose traceback holds the uncharged pixels
                    await held.enter_async_context(self.ctx.memory.overdraft)
                    pixels = await self._gather(keys, keep=False)
            yield pixels

    def drop_pixels(self) -> None:
        self.ctx.charge(-size_of(self.kept))
        self.kept = {}

    async def _gather(self, keys: Collection[str], keep: bool) -> dict[str, Tile]:
        pixels = dict(self.kept)  # which another choice's first token may drop meanwhile
        for image in self.manifests:
            async for tiles in self._preprocess(image, set(keys) - pixels.keys()):
                if keep:
                    self._keep(tiles)
                pixels |= tiles
        return {key: pixels[key] for key in keys if key in pixels}

    async def _preprocess(self, image: PlannedImage, keys: set[str]) -> AsyncIterator[dict[str, Tile]]:
        """Preprocesses the image, or those frames of a video, that have any of these keys.

        It updates the manifest, since the cached one may come from another version of Pillow.
        """
        manifest = self.manifests[image]
        if isinstance(image, PlannedVideo):
            groups = [group for group in image.groups if any(manifest[tile] in keys for tile in group.tiles)]
            async for group, tiles in self.frames.preprocess(self.scope, self.dtype, image, groups):
                manifest[group.tiles.start : group.tiles.stop] = [key for key, _ in tiles]
                yield dict(tiles)
        elif not keys.isdisjoint(manifest):
            tiles = await self.preprocessor.preprocess(self.scope, self.dtype, image)
            self.manifests[image] = [key for key, _ in tiles]
            yield dict(tiles)

    def _keep(self, tiles: Mapping[str, Tile]) -> None:
        new = {key: tile for key, tile in tiles.items() if key not in self.kept}
        self.ctx.charge(size_of(new))
        self.kept |= new
