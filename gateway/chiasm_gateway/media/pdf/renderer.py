"""A PDF as one image a page. A page is drawn only when its pixels are needed."""

import json
import math

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.machine import show_bytes
from chiasm_core.settings import Api
from chiasm_core.store import MemoryStore
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.media.images.formats import format_of
from chiasm_gateway.media.images.pages import Page
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.sandbox.pool import Sandbox

LONGEST_EDGE = 4096  # a poster is drawn more coarsely
PIXEL_BYTES = 12  # to hold and decode a drawn page


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not format_of(data)


class Pdfs:
    def __init__(self, settings: Api) -> None:
        self.settings = settings
        self.sandbox = Sandbox("chiasm_gateway.media.pdf.job", settings.pdf_seconds, settings.pdf_bytes)
        self.known = MemoryStore(4 * 2**20, settings.cache_seconds)
        self.drawing = settings.pdf_dpi, min(LONGEST_EDGE, math.isqrt(settings.max_pixels))

    async def inspect(self, data: bytes, key: str, where: str) -> list[Page]:
        """Lists the pages without drawing any. `key` names the file."""
        limit = self.settings.max_pdf_pages
        entry = (await self.known.get([key])).get(key)
        entry = entry or await self._run("measure", data, (*self.drawing, limit), "this PDF", where)
        await self.known.put({key: entry})
        found = json.loads(entry)
        if found["count"] > limit:
            raise TooLarge(
                f"this PDF has {found['count']} pages, and the limit is {limit} (--max-pdf-pages).", where
            )
        return [Page(index, w, h, PIXEL_BYTES * w * h) for index, (w, h) in enumerate(found["sizes"])]

    async def draw(self, image: PlannedImage) -> bytes:
        """The page as an image file."""
        page, what = image.page, f"page {image.page.index + 1} of this PDF"
        return await self._run("draw", image.data, (page.index, page.width, page.height), what, image.where)

    async def _run(
        self, function: str, data: bytes, numbers: tuple[int, ...], what: str, where: str
    ) -> bytes:
        settings = self.settings
        try:
            return await self.sandbox.run(data, *numbers, function=function)
        except JobRefused as error:
            raise RequestError(f"{what} {error}", where) from None
        except JobFailed:
            raise RequestError(
                f"{what} is cut off or damaged, or takes more than {settings.pdf_seconds:g} s "
                f"(--pdf-seconds) or {show_bytes(settings.pdf_bytes)} (--pdf-bytes) to read. Save it again, "
                "or send its pages as images.",
                where,
            ) from None
