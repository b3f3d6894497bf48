"""Plans a video part: which frames to take, and their layout in the prompt. No frame is decoded here."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.families.video import Clip, VideoForm, VideoLayout
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Attachment, VideoOptions
from chiasm_gateway.media.images.pages import Page
from chiasm_gateway.media.jobs import MediaJobs
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.sources.reader import VideoFile
from chiasm_gateway.media.video.footage import FileFootage, ListFootage, read_frame_list
from chiasm_gateway.media.video.sampling import sample_file, sample_list


@dataclass(frozen=True)
class Group:
    """The frames that are preprocessed together: one, or two where the tower has a temporal patch."""

    times: tuple[float, ...]
    tiles: range  # indices into the video's tiles


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedVideo(PlannedImage):
    """A video, which the rest of the gateway treats as one image whose tiles are its frames."""

    footage: FileFootage | ListFootage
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
        """Map each frame's time to the index of its first tile."""
        return {time: group.tiles[0] for group in self.groups for time in group.times}


class VideoPlanner:
    def __init__(self, form: VideoForm, settings: Api, jobs: MediaJobs) -> None:
        self.form = form
        self.settings = settings
        self.jobs = jobs

    async def plan(
        self,
        part: Attachment,
        file: VideoFile | None,
        options: VideoOptions,
        tenant: str,
        geometry: Geometry,
        max_tiles: int | None,
    ) -> PlannedVideo:
        """Plan the video in `file`, or without one, the list of frames in the part's URL."""
        footage: FileFootage | ListFootage
        limit = self.settings.max_video_frames
        if file:
            footage = FileFootage(self.jobs, file, self.settings.max_pixels)
            clip = sample_file(await footage.timeline(tenant), options, self.form, limit)
        else:
            footage = await asyncio.to_thread(read_frame_list, part, options, self.settings)
            clip = sample_list(footage.size, list(footage.frames), options, limit)
        plan = await asyncio.to_thread(self.form.plan, clip, geometry, part.detail, max_tiles)
        as_image = b"", "", Page(0, *clip.size, 0), part.where, plan.layout
        return PlannedVideo(*as_image, footage=footage, clip=clip, plan=plan, group_frames=self.form.group)
