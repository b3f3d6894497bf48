"""A request's images and files → their layouts. Only headers are read: no pixel is decoded here."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.families.geometry import Geometry, Layout
from chiasm_core.settings import Api
from chiasm_core.tasks import together
from chiasm_gateway.admission import Ticket
from chiasm_gateway.conversation import Attachment, Chat, Message
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.media.embeddings import Embeddings
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.images.formats import ANY_FORMAT, format_of
from chiasm_gateway.media.images.pages import Page, inspect
from chiasm_gateway.media.images.sources import Sources
from chiasm_gateway.media.pdf.renderer import Pdfs, is_pdf
from chiasm_gateway.media.video.planning import Videos

Charge = Callable[[int], None]


class Attachments:
    def __init__(
        self,
        settings: Api,
        sources: Sources,
        files: Files,
        pdfs: Pdfs,
        embeddings: Embeddings,
        videos: Videos,
    ) -> None:
        self.settings = settings
        self.sources = sources
        self.files = files
        self.pdfs = pdfs
        self.embeddings = embeddings
        self.videos = videos

    async def read(
        self, chat: Chat, geometry: Geometry, ticket: Ticket
    ) -> tuple[list[Message[Layout]], list[PlannedImage]]:
        """The messages with each image's layout in its place, and the images."""
        settings, tenant, charge_budget, downloaded = self.settings, ticket.tenant, ticket.charge, 0
        parts = chat.attachments
        max_tiles = min(filter(None, (chat.max_tiles, settings.max_tiles)), default=None)
        one_pdf = asyncio.Lock()  # so that a request with many does not fill the sandbox's queue
        pdf_pages: list[str] = []

        def check_count(wheres: list[str]) -> None:
            if len(wheres) > settings.max_images:
                limit = f"the limit is {settings.max_images} (--max-images)"
                raise RequestError(
                    f"the request has {len(wheres)} images, and {limit}.", wheres[settings.max_images]
                )

        def lay_out(part: Attachment, data: bytes, digest: str, pages: list[Page]) -> list[PlannedImage]:
            try:
                layouts = [geometry.plan((p.width, p.height), part.detail, max_tiles) for p in pages]
            except RequestError as error:
                raise type(error)(error.reason, part.where, error.code) from None
            return [
                PlannedImage(data, digest, p, part.where, layout)
                for p, layout in zip(pages, layouts, strict=True)
            ]

        def plan(part: Attachment, data: bytes) -> list[PlannedImage]:
            pages = inspect(data, part.where, settings.max_pixels, settings.max_images)
            return lay_out(part, data, hashlib.sha256(data).hexdigest(), pages)

        async def plan_pdf(part: Attachment, data: bytes) -> list[PlannedImage]:
            async with one_pdf:
                digest = f"{(await asyncio.to_thread(hashlib.sha256, data)).hexdigest()}{self.pdfs.drawing}"
                pages = await self.pdfs.inspect(data, digest + tenant, part.where)
                pdf_pages.extend([part.where] * len(pages))
                check_count(pdf_pages)
                images = await asyncio.to_thread(lay_out, part, data, digest, pages)
                return [replace(image, render=self.pdfs.draw) for image in images]

        async def read(part: Attachment) -> list[PlannedImage]:
            def charge(size: int) -> None:
                nonlocal downloaded
                if (downloaded := downloaded + size) > settings.max_body_bytes:
                    limit = f"the limit is {settings.max_body_bytes} (--max-body-bytes)"
                    raise TooLarge(
                        f"the request's images have at least {downloaded} bytes, and {limit}.", part.where
                    )
                charge_budget(size)

            if part.embeds is not None:
                return [await self.embeddings.plan(part, geometry, charge_budget)]
            if part.video or part.document:
                data = await self.videos.read(part, ticket, charge)
            else:
                data = await self._bytes(part, tenant, charge)
            if not isinstance(data, bytes):
                options = part.options.over(chat.video)
                return [await self.videos.plan(data, part, options, tenant, geometry, max_tiles)]
            if part.document and is_pdf(data):
                return await plan_pdf(part, data)
            if part.document and not format_of(data):
                raise RequestError(
                    f"these {len(data):,} bytes are not a PDF or a video, nor {ANY_FORMAT}. "
                    "Send text as a text part.",
                    part.where,
                )
            return await asyncio.to_thread(plan, part, data)

        check_count([part.where for part in parts])
        files = await together(map(read, parts))
        images = [image for pages in files for image in pages]
        check_count([image.where for image in images])
        layouts = ([part for image in pages for part in image.parts] for pages in files)

        def laid_out(message: Message[Any]) -> Message[Layout]:
            groups = ([part] if isinstance(part, str) else next(layouts) for part in message.parts)
            return replace(message, parts=[part for group in groups for part in group])

        return [laid_out(message) for message in chat.messages], images

    async def _bytes(self, part: Attachment, tenant: str, charge: Charge) -> bytes:
        if not part.uploaded:
            return await self.sources.read(part.source, part.where, charge)
        file = await self.files.describe(tenant, part.source, part.where)
        charge(file.bytes)
        return await self.files.read(tenant, file, part.where)
