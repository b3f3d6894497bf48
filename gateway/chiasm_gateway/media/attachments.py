"""Reads a request's attachments and plans each image's tiles. Only headers are read; no pixel is decoded."""

import asyncio
import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from chiasm_core.errors import RequestError, TooLarge, error_param
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.families.video import VideoForm
from chiasm_core.settings import Api
from chiasm_core.tasks import together
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.conversation import Attachment, Chat, Message
from chiasm_gateway.media.embeddings import Embeddings
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.formats import ANY_FORMAT, format_of, is_pdf
from chiasm_gateway.media.images.pages import inspect, select_pages
from chiasm_gateway.media.pdf.renderer import PdfRenderer
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.sources.reader import SourceReader, VideoFile
from chiasm_gateway.media.video.footage import is_frame_list, video_jobs
from chiasm_gateway.media.video.planning import VideoPlanner


@dataclass
class Reading:
    """What the attachments of one request share while they are read concurrently."""

    settings: Api
    chat: Chat
    geometry: Geometry
    ctx: RequestContext
    fetched_bytes: int = 0  # that did not come in the body
    pdf_pages: list[str] = field(default_factory=list)  # each page's part
    pdf_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # so many PDFs cannot fill the job queue
    # Many parts may each name some pages of one file, which is read, charged and hashed once.
    paged_files: dict[tuple[str, bool], VideoFile | bytes] = field(default_factory=dict)
    paged_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    pdf_digests: dict[int, tuple[bytes, str]] = field(default_factory=dict)  # by the id of the bytes

    @property
    def max_tiles(self) -> int | None:
        return min(filter(None, (self.chat.max_tiles, self.settings.max_tiles)), default=None)

    def charge(self, size: int) -> None:
        self.fetched_bytes += size
        if self.fetched_bytes > self.settings.max_body_bytes:
            limit = f"the limit is {self.settings.max_body_bytes} (--max-body-bytes)"
            raise TooLarge(f"the request's images have at least {self.fetched_bytes} bytes, and {limit}.")
        self.ctx.charge(size)

    def check_count(self, parts: list[str]) -> None:
        """Enforce --max-images, given the name of each image's part."""
        if len(parts) > (limit := self.settings.max_images):
            message = f"the request has {len(parts)} images, and the limit is {limit} (--max-images)."
            raise RequestError(message, parts[limit])


class FileReaders:
    """What fetches and opens files. All models share it, so its limits hold for the whole gateway."""

    def __init__(self, settings: Api, files: Files) -> None:
        self.sources = SourceReader(settings, files)
        self.pdfs = PdfRenderer(settings)
        self.video_jobs = video_jobs(settings)

    async def close(self) -> None:
        await self.sources.fetcher.close()


class Attachments:
    def __init__(
        self, settings: Api, readers: FileReaders, embedding_width: int, video_form: VideoForm
    ) -> None:
        self.settings = settings
        self.sources = readers.sources
        self.pdfs = readers.pdfs
        self.embeddings = Embeddings(settings, embedding_width)
        self.videos = VideoPlanner(video_form, settings, readers.video_jobs)

    async def read(
        self, chat: Chat, geometry: Geometry, ctx: RequestContext
    ) -> tuple[list[Message[Layout]], list[PlannedImage]]:
        """Return the messages with layouts in place of their attachments, and the planned images."""
        reading = Reading(self.settings, chat, geometry, ctx)
        reading.check_count([part.where for part in chat.attachments])
        files = await together(self._plan(part, reading) for part in chat.attachments)
        images = [image for pages in files for image in pages]
        reading.check_count([image.where for image in images])
        layouts = ([part for image in pages for part in image.parts] for pages in files)

        def with_layouts(message: Message[Any]) -> Message[Layout]:
            groups = ([part] if isinstance(part, str) else next(layouts) for part in message.parts)
            return replace(message, parts=[part for group in groups for part in group])

        return [with_layouts(message) for message in chat.messages], images

    async def _plan(self, part: Attachment, reading: Reading) -> list[PlannedImage]:
        ctx, geometry = reading.ctx, reading.geometry
        with error_param(part.where):
            if part.embeds is not None:
                return [await self.embeddings.plan(part, geometry, ctx.charge)]
            content = None if is_frame_list(part) else await self._read(part, reading)
            if isinstance(content, bytes):
                return await self._plan_pages(part, content, reading)
            if part.pages:
                raise RequestError("a video has no `pages`. Choose a part of it with `start` and `end`.")
            options = part.options.over(reading.chat.video)
            return [await self.videos.plan(part, content, options, ctx.tenant, geometry, reading.max_tiles)]

    async def _read(self, part: Attachment, reading: Reading) -> VideoFile | bytes:
        if not part.pages:
            return await self.sources.read(part, reading.ctx, reading.charge)
        async with reading.paged_lock:
            if (key := (part.source, part.uploaded)) not in reading.paged_files:
                reading.paged_files[key] = await self.sources.read(part, reading.ctx, reading.charge)
        return reading.paged_files[key]

    async def _plan_pages(self, part: Attachment, data: bytes, reading: Reading) -> list[PlannedImage]:
        """Plan an image file or a PDF, each of whose pages is one image."""

        def plan() -> list[PlannedImage]:
            limits = self.settings.max_pixels, self.settings.max_images
            found = pages or select_pages(inspect(data, part.where, *limits), part.pages)
            name = digest or hashlib.sha256(data).hexdigest()
            layouts = [
                reading.geometry.plan((p.width, p.height), part.detail, reading.max_tiles) for p in found
            ]
            return [
                PlannedImage(data, name, p, part.where, layout, render)
                for p, layout in zip(found, layouts, strict=True)
            ]

        digest, pages, render = "", None, None
        if part.document and is_pdf(data):
            async with reading.pdf_lock:
                if id(data) not in reading.pdf_digests:
                    hashed = await asyncio.to_thread(hashlib.sha256, data)
                    reading.pdf_digests[id(data)] = data, f"{hashed.hexdigest()}{self.pdfs.resolution}"
                digest, render = reading.pdf_digests[id(data)][1], self.pdfs.render
                pages = await self.pdfs.pages(data, digest, reading.ctx.tenant, part.pages)
                reading.pdf_pages += [part.where] * len(pages)
                reading.check_count(reading.pdf_pages)
        elif part.document and not format_of(data):
            raise RequestError(
                f"these {len(data):,} bytes are not a PDF or a video, nor {ANY_FORMAT}. "
                "Send text as a text part."
            )
        return await asyncio.to_thread(plan)
