"""Presents a PDF as one image per page. A page is rendered only when its pixels are needed."""

import asyncio
import math
from collections.abc import Sequence

from chiasm_core.errors import RequestError, TooLarge, error_param
from chiasm_core.settings import Api
from chiasm_core.store import MemoryStore
from chiasm_gateway.conversation import MAX_PAGE
from chiasm_gateway.media.images.pages import Page, select_pages
from chiasm_gateway.media.jobs import MediaJobs
from chiasm_gateway.media.preprocessing import PlannedImage

LONGEST_EDGE = 4096  # pixels; a poster is rendered at a lower resolution
BYTES_PER_PIXEL = 12  # to hold and decode a rendered page
TEXT_CACHE_BYTES = 8 * 2**20
TEXT_SECONDS = 5  # that a request waits for a text layer, which it can do without


class PdfRenderer:
    def __init__(self, settings: Api) -> None:
        advice = "Save it again, or send its pages as images."
        self.jobs = MediaJobs("pdf", settings.pdf_seconds, settings.pdf_bytes, settings.cache_seconds, advice)
        self.resolution = settings.pdf_dpi, min(LONGEST_EDGE, math.isqrt(settings.max_pixels))
        self.max_pages = settings.max_pdf_pages
        self.texts = MemoryStore(TEXT_CACHE_BYTES, settings.cache_seconds)

    async def pages(self, data: bytes, digest: str, tenant: str, numbers: Sequence[int] = ()) -> list[Page]:
        """List the pages and their sizes without rendering any. `numbers` selects some, counted from 1."""
        if len(numbers) > self.max_pages:
            raise TooLarge(
                f"this names {len(numbers)} pages, and the limit is {self.max_pages} (--max-pdf-pages)."
            )
        limit = max(MAX_PAGE, self.max_pages) if numbers else self.max_pages
        found = await self.jobs.measured(
            f"{digest}{limit}",
            tenant,
            lambda: self.jobs.run("this PDF", "measure", data, *self.resolution, limit),
        )
        if found["count"] > limit:
            advice = "" if numbers else " (--max-pdf-pages). Name some in `pages`"
            raise TooLarge(f"this PDF has {found['count']} pages, and the limit is {limit}{advice}.")
        pages = [Page(index, w, h, BYTES_PER_PIXEL * w * h) for index, (w, h) in enumerate(found["sizes"])]
        return select_pages(pages, numbers)

    async def text(self, pages: list[PlannedImage], tenant: str) -> str:
        """The text layer of some pages of one file, or "" if it has none that can be read in time."""
        indices = [image.page.index for image in pages]
        key = repr((pages[0].file_digest, indices, tenant))
        if (text := (await self.texts.get([key])).get(key)) is None:
            try:
                async with asyncio.timeout(TEXT_SECONDS):
                    text = await self.jobs.run("this PDF", "text", pages[0].data, *indices)
            except (RequestError, TimeoutError):
                return ""
            await self.texts.put({key: text})
        return text.decode(errors="replace")

    async def render(self, image: PlannedImage) -> bytes:
        """Render one page as a PNG file."""
        page, subject = image.page, f"page {image.page.index + 1} of this PDF"
        with error_param(image.where):
            return await self.jobs.run(subject, "render", image.data, page.index, page.width, page.height)
