"""Where a video's frames come from: a file, which a sandbox decodes, or a list of images."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL import Image

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Size
from chiasm_core.machine import show_bytes
from chiasm_core.settings import Api
from chiasm_core.store import MemoryStore
from chiasm_gateway.conversation import Attachment, VideoOptions
from chiasm_gateway.media.images import data_urls
from chiasm_gateway.media.images.pages import Page, decode, inspect
from chiasm_gateway.media.video.sampling import Timeline
from chiasm_gateway.media.video.sources import VideoFile
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.sandbox.pool import Sandbox

FRAME_LIST = re.compile(r"\s{0,64}data:video/(?:jpe?g|png|webp);base64,", re.IGNORECASE)


class Footage(Protocol):
    @property
    def memory(self) -> int:
        """What the gateway holds to decode one frame."""

    def name(self, time: float) -> str:
        """The same name means the same frame."""

    async def read(self, times: Sequence[float], size: Size, resample: int) -> Iterator[Image.Image]:
        """The frames at ascending times. The iterator blocks."""


class VideoDecoder:
    def __init__(self, settings: Api) -> None:
        self.settings = settings
        self.sandbox = Sandbox("chiasm_gateway.media.video.job", settings.video_seconds, settings.video_bytes)
        self.known = MemoryStore(4 * 2**20, settings.cache_seconds)

    async def measure(self, file: VideoFile, tenant: str) -> "FileFootage":
        key = repr((file.name, tenant))
        entry = (await self.known.get([key])).get(key) or await self.run("measure", file, {})
        await self.known.put({key: entry})
        size, count, rate, duration = json.loads(entry)
        return FileFootage(self, file, Timeline(tuple(size), count, rate, duration))

    async def run(self, function: str, file: VideoFile, asked: Any) -> bytes:
        settings, (opened, start) = self.settings, await file.open()
        numbers = settings.max_pixels, start, file.size
        try:
            return await self.sandbox.run(
                json.dumps(asked).encode(), *numbers, function=function, file=opened
            )
        except JobRefused as refusal:
            raise RequestError(str(refusal)) from None
        except JobFailed:
            raise RequestError(
                f"this video is damaged, or takes more than {settings.video_seconds:g} s (--video-seconds) "
                f"or {show_bytes(settings.video_bytes)} (--video-bytes) to read. Save it again at a lower "
                "resolution, or ask for fewer frames."
            ) from None


@dataclass(frozen=True)
class FileFootage:
    decoder: VideoDecoder
    file: VideoFile
    timeline: Timeline
    memory = 0

    def name(self, time: float) -> str:
        return f"{self.file.name} {time:.6f}"

    async def read(self, times: Sequence[float], size: Size, resample: int) -> Iterator[Image.Image]:
        asked = times, size, resample
        pixels, length = await self.decoder.run("decode", self.file, asked), 3 * size[0] * size[1]
        starts = range(0, len(times) * length, length)
        return (Image.frombytes("RGB", size, pixels[start : start + length]) for start in starts)


@dataclass(frozen=True)
class ListedFrame:
    data: bytes
    digest: str
    page: Page


@dataclass(frozen=True)
class ListFootage:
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


def read_frame_list(url: str, where: str, options: VideoOptions, settings: Api) -> ListFootage:
    """vLLM's data:video/jpeg;base64,FRAME1,FRAME2. Only headers are read. It blocks."""
    limit = settings.max_video_frames
    texts = url.rstrip(", \r\n").split(",", limit + 1)[1:]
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
            single = "data:;base64," + text
            data = data_urls.read_clean(single) or data_urls.read_any(single, where)
            page = inspect(data, where, settings.max_pixels, 1)[0]
        except RequestError as error:
            raise RequestError(f"in frame {number}, {error.reason}", code=error.code) from None
        frames[index / (options.fps or 1)] = ListedFrame(data, hashlib.sha256(data).hexdigest(), page)
    return ListFootage(frames, where)
