"""Renders the pages of a PDF or a TIFF as PNGs for --per-page, with the gateway's libraries."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pypdfium2
from PIL import Image

from chiasm.client import UnreadableInput
from chiasm.client_settings import BatchSettings
from chiasm.content_parts import PDF, media_type_at, read_file
from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.media.images.pages import Page, decode, inspect
from chiasm_gateway.media.pdf.renderer import LONGEST_EDGE
from chiasm_gateway.media.pdf.text_layer import pages_text

MAX_TIFF_PAGES = 10_000
PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even for closing its objects


@contextmanager
def open_pdf(path: Path) -> Iterator[pypdfium2.PdfDocument]:
    """PDFium reads only the parts that it needs, so the file may have any size."""
    try:
        with PDFIUM_LOCK, pypdfium2.PdfDocument(path) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableInput("this PDF is encrypted. Give a copy that needs no password") from None
        raise UnreadableInput("this PDF is cut off or damaged") from None
    except OSError:
        raise UnreadableInput(f"cannot read {path}") from None


@contextmanager
def open_tiff(path: Path, settings: BatchSettings) -> Iterator[tuple[bytes, list[Page]]]:
    data = read_file(path, settings)
    try:
        yield data, inspect(data, "", Api.model_fields["max_pixels"].default, MAX_TIFF_PAGES)
    except RequestError as error:
        raise UnreadableInput(error.reason) from None


def count_pages(path: Path, settings: BatchSettings) -> int:
    if media_type_at(path) == PDF:
        with open_pdf(path) as document:
            return len(document)
    with open_tiff(path, settings) as (_, pages):
        return len(pages)


def page_text(path: Path, index: int) -> str:
    """A page's text layer, or "" if it has none that can be read."""
    with suppress(UnreadableInput):
        if media_type_at(path) == PDF:
            with open_pdf(path) as document:
                return pages_text(document, [index])
    return ""


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def render_page(path: Path, index: int, settings: BatchSettings) -> bytes:
    if media_type_at(path) != PDF:
        with open_tiff(path, settings) as (data, pages):
            return png(decode(data, pages[index], ""))
    with open_pdf(path) as document:
        document.init_forms()  # without this, text typed into form fields is not rendered
        page = document[index]
        longest_edge = min(LONGEST_EDGE, settings.max_page_edge or LONGEST_EDGE)
        with closing(page.render(min(settings.pdf_dpi / 72, longest_edge / max(page.get_size())))) as bitmap:
            image = bitmap.to_pil().convert("RGB")
    return png(image)
