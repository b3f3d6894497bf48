"""A video part → its frames' times and its layout. None of the chosen frames is decoded here."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.families.video import Clip, VideoForm, VideoLayout
from chiasm_core.settings import Api
from chiasm_gateway.admission import Ticket
from chiasm_gateway.conversation import Attachment, VideoOptions
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.images.pages import Page
from chiasm_gateway.media.images.sources import Sources
from chiasm_gateway.media.video.footage import Footage, VideoDecoder, is_frame_list, read_frame_list
from chiasm_gateway.media.video.sampling import sample_file, sample_list
from chiasm_gateway.media.video.sources import Charge, VideoFile, VideoSources


@dataclass(frozen=True)
class Group:
    """Frames that are cut together: one, or on Qwen two."""

    times: tuple[float, ...]
    tiles: range  # among the video's


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedVideo(PlannedImage):
    """To a request's tiles it is one image, whose tiles are its frames."""

    footage: Footage
    clip: Clip
    plan: VideoLayout
    group_frames: int

    @property
    def parts(self) -> tuple[str | Layout, ...]:
        return self.plan.parts or (self.layout,)

    @cached_property
    def groups(self) -> list[Group]:
        times, step = self.clip.times, self.group_frames
        each = len(self.plan.still.tiles) if self.plan.still else 1
        return [
            Group(times[first : first + step], range(number * each, (number + 1) * each))
            for number, first in enumerate(range(0, len(times), step))
        ]

    @property
    def frames(self) -> dict[float, int]:
        """Each frame's time, and its first tile."""
        return {time: group.tiles[0] for group in self.groups for time in group.times}


class Videos:
    def __init__(self, form: VideoForm, settings: Api, sources: Sources, files: Files) -> None:
        self.form = form
        self.settings = settings
        self.sources = VideoSources(settings, sources, files)
        self.decoder = VideoDecoder(settings)

    async def read(self, part: Attachment, ticket: Ticket, charge: Charge) -> VideoFile | str | bytes:
        """A video's file, or a list of frames as its URL, or the bytes of a `file` part that is no video."""
        return part.source if is_frame_list(part) else await self.sources.read(part, ticket, charge)

    async def plan(
        self,
        source: VideoFile | str,
        part: Attachment,
        options: VideoOptions,
        tenant: str,
        geometry: Geometry,
        max_tiles: int | None,
    ) -> PlannedVideo:
        try:
            footage, clip = await self._sample(source, part, options, tenant)
            plan = await asyncio.to_thread(self.form.plan, clip, geometry, part.detail, max_tiles)
        except RequestError as error:
            raise in_part(error, part.where) from None
        page = Page(0, *clip.size, 0)
        return PlannedVideo(
            b"",
            "",
            page,
            part.where,
            plan.layout,
            footage=footage,
            clip=clip,
            plan=plan,
            group_frames=self.form.group,
        )

    async def _sample(
        self, source: VideoFile | str, part: Attachment, options: VideoOptions, tenant: str
    ) -> tuple[Footage, Clip]:
        limit = self.settings.max_video_frames
        if isinstance(source, str):
            listed = await asyncio.to_thread(read_frame_list, source, part.where, options, self.settings)
            return listed, sample_list(listed.size, list(listed.frames), options, limit)
        footage = await self.decoder.measure(source, tenant)
        return footage, sample_file(footage.timeline, options, self.form, limit)


def in_part(error: RequestError, where: str) -> RequestError:
    """Names the part, unless the fault is the server's."""
    return type(error)(error.reason, where, error.code) if error.status in (400, 413) else error
