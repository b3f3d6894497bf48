"""Preprocesses a video's frames into tiles. Each group has a manifest, so only new frames are decoded."""

import itertools
import json
from collections.abc import AsyncIterator, Iterator
from functools import partial

from PIL.Image import Image

from chiasm_core.errors import error_param
from chiasm_core.protocol.keys import manifest_key, tile_key
from chiasm_core.protocol.messages import Tile
from chiasm_core.tasks import SingleFlight
from chiasm_gateway import metrics
from chiasm_gateway.media.preprocessing import TILE_COPIES, UNKNOWN, KeyedTiles, Preprocessor
from chiasm_gateway.media.video.planning import Group, PlannedVideo

# The most that one job in the sandbox decodes.
BATCH_FRAMES = 32
BATCH_BYTES = 64 * 2**20


def group_key(scope: str, dtype: str, video: PlannedVideo, group: Group) -> str:
    plan = video.plan
    recipe = plan.frame_size, int(plan.resample), plan.still and (plan.still.tiles, plan.still.steps)
    return manifest_key(scope, dtype, repr(recipe), repr([video.footage.name(time) for time in group.times]))


def frame_bytes(video: PlannedVideo) -> int:
    sizes = [video.plan.frame_size, *(video.plan.still.tiles if video.plan.still else ())]
    return sum(3 * width * height for width, height in sizes)


class FramePreprocessor:
    def __init__(self, images: Preprocessor) -> None:
        self.images = images
        self.in_flight: SingleFlight[tuple[str, ...], list[KeyedTiles]] = SingleFlight()

    async def manifest(self, scope: str, dtype: str, video: PlannedVideo) -> list[str]:
        keys = [group_key(scope, dtype, video, group) for group in video.groups]
        found = await self.images.load_manifests(keys)
        return [
            tile
            for key, group in zip(keys, video.groups, strict=True)
            for tile in (json.loads(found[key]) if key in found else [UNKNOWN] * len(group.tiles))
        ]

    async def preprocess(
        self, scope: str, dtype: str, video: PlannedVideo, groups: list[Group]
    ) -> AsyncIterator[tuple[Group, KeyedTiles]]:
        """Decodes a few groups at a time. Concurrent requests for the same frames share the work."""
        step = max(1, min(BATCH_FRAMES, BATCH_BYTES // frame_bytes(video)) // video.group_frames)
        for first in range(0, len(groups), step):
            batch = groups[first : first + step]
            keys = tuple(group_key(scope, dtype, video, group) for group in batch)
            with error_param(video.where):
                tiles = await self.in_flight.run(keys, partial(self._run, scope, dtype, video, batch, keys))
            for result in zip(batch, tiles, strict=True):
                yield result

    async def _run(
        self, scope: str, dtype: str, video: PlannedVideo, batch: list[Group], keys: tuple[str, ...]
    ) -> list[KeyedTiles]:
        def work() -> list[KeyedTiles]:
            tiles = (self._tiles(video, itertools.islice(frames, len(group.times))) for group in batch)
            return [[(tile_key(scope, dtype, tile), tile) for tile in own] for own in tiles]

        times = [time for group in batch for time in group.times]
        frames = await video.footage.read(times, video.plan.frame_size, video.plan.resample)
        memory = video.footage.memory + (len(times) + TILE_COPIES) * frame_bytes(video)
        tiles = await self.images.pool.run(work, memory)
        metrics.FRAMES_DECODED.inc(len(times))
        await self.images.save_manifests(dict(zip(keys, tiles, strict=True)))
        return tiles

    def _tiles(self, video: PlannedVideo, frames: Iterator[Image]) -> list[Tile]:
        if still := video.plan.still:
            return [
                Tile(*part.size, part.tobytes()) for part in self.images.geometry.cut(next(frames), still)
            ]
        pixels = [frame.tobytes() for frame in frames]
        if pixels.count(pixels[0]) == len(pixels):  # the tower repeats a single frame, as it does an image
            return [Tile(*video.plan.frame_size, pixels[0])]
        pixels += pixels[-1:] * (video.group_frames - len(pixels))
        return [Tile(*video.plan.frame_size, b"".join(pixels), frames=len(pixels))]
