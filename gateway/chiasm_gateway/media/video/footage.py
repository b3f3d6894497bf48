"""The two sources of a video's frames: a file that a sandbox decodes, and a list of images."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Size
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Attachment, VideoOptions
from chiasm_gateway.media.images.pages import Page, decode, inspect
from chiasm_gateway.media.jobs import MediaJobs
from chiasm_gateway.media.sources import data_urls
from chiasm_gateway.media.sources.reader import VideoFile
from chiasm_gateway.media.video.sampling import Timeline

FRAME_LIST = re.compile(r"\s{0,64}data:video/(?:jpe?g|png|webp);base64,", re.IGNORECASE)


def video_jobs(settings: Api) -> MediaJobs:
    advice = "Save it again at a lower resolution, or ask for fewer frames."
    return MediaJobs("video", settings.video_seconds, settings.video_bytes, settings.cache_seconds, advice)


@dataclass(frozen=True)
class FileFootage:
    jobs: MediaJobs
    file: VideoFile
    max_pixels: int
    memory = 0  # that the gateway itself needs to decode a frame

    async def timeline(self, tenant: str) -> Timeline:
        size, *timing = await self.jobs.measured(self.file.name, tenant, lambda: self._run("measure", b""))
        return Timeline(tuple(size), *timing)

    def name(self, time: float) -> str:
        """Identify the frame at `time` for cache keys."""
        return f"{self.file.name} {time:.6f}"

    async def read(self, times: Sequence[float], size: Size, resample: int) -> Iterator[Image.Image]:
        """Decode the frames at ascending `times`. The iterator blocks, so consume it in a thread."""
        pixels = await self._run("decode", json.dumps([times, size, resample]).encode())
        length = 3 * size[0] * size[1]
        return (
            Image.frombytes("RGB", size, pixels[i * length : (i + 1) * length]) for i in range(len(times))
        )

    async def _run(self, function: str, request: bytes) -> bytes:
        file, offset = await self.file.open()
        return await self.jobs.run(
            "this video", function, request, self.max_pixels, offset, self.file.size, file=file
        )


@dataclass(frozen=True)
class ListedFrame:
    data: bytes
    digest: str
    page: Page


@dataclass(frozen=True)
class ListFootage:
    """Frames that the caller sent as images. It offers the same `memory`, `name` and `read` as a file."""

    frames: dict[float, ListedFrame]  # by time
    where: str

    @property
    def size(self) -> Size:
        page = next(iter(self.frames.values())).page
        return page.width, page.height

    @property
    def memory(self) -> int:
        return max(frame.page.memory for frame in self.frames.values())

    def name(self, time: float) -> str:
        return self.frames[time].digest

    async def read(self, times: Sequence[float], size: Size, resample: int) -> Iterator[Image.Image]:
        frames = (self.frames[time] for time in times)
        return (decode(frame.data, frame.page, self.where).resize(size, resample) for frame in frames)


def is_frame_list(part: Attachment) -> bool:
    return part.video and bool(FRAME_LIST.match(part.source))


def read_frame_list(part: Attachment, options: VideoOptions, settings: Api) -> ListFootage:
    """Parse vLLM's data:video/jpeg;base64,FRAME1,FRAME2, reading only each image's header. It blocks."""
    limit = settings.max_video_frames
    texts = part.source.rstrip(", \r\n").split(",", limit + 1)[1:]
    if len(texts) > limit:
        raise RequestError(f"the list has more than the limit of {limit} frames (--max-video-frames).")
    if not texts:
        raise RequestError("the list has no frames. Send data:video/jpeg;base64,FRAME1,FRAME2.")
    indices = options.frames_indices or range(len(texts))
    if len(indices) != len(texts) or list(indices) != sorted(set(indices)):
        raise RequestError(
            f"`frames_indices` must hold one rising number for each of the {len(texts)} frames."
        )
    frames = {}
    for number, (index, text) in enumerate(zip(indices, texts, strict=True), 1):
        try:
            data = data_urls.decode("data:;base64," + text)
            page = inspect(data, part.where, settings.max_pixels, 1)[0]
        except RequestError as error:
            raise RequestError(f"in frame {number}, {error.reason}", code=error.code) from None
        frames[index / (options.fps or 1)] = ListedFrame(data, hashlib.sha256(data).hexdigest(), page)
    return ListFootage(frames, part.where)
