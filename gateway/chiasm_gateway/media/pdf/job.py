"""The sandbox jobs that measure a PDF's pages, render one of them, and read their text."""

import ctypes
import io
import json
import math

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from chiasm_gateway.media.pdf import fonts, text_layer
from chiasm_gateway.sandbox import JobRefused

EPSILON = 1e-6  # of a pixel, so that a whole number of them is not rounded up


def measure(data: bytes, dpi: int, longest_edge: int, max_pages: int) -> bytes:
    """Return JSON with the page count and, unless there are too many pages, their sizes in pixels."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise JobRefused("this PDF is encrypted. Send a copy that opens without a password.") from None
        raise
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise JobRefused(
            "this PDF is a dynamic XFA form, whose pages only say to open it in Adobe Reader. Print it to a "
            "PDF from there, and send that."
        )
    sizes = []
    for index, unit in enumerate(user_units(document, data) if len(document) <= max_pages else []):
        size = document.get_page_size(index)  # in the page's units, as it is shown
        scale = min(unit * dpi / 72, longest_edge / max(size))
        sizes.append([math.ceil(side * scale - EPSILON) or 1 for side in size])
    return json.dumps({"count": len(document), "sizes": sizes}).encode()


def user_units(document: pypdfium2.PdfDocument, data: bytes) -> list[float]:
    """Return each page's /UserUnit, its unit of length in points.

    PDFium does not expose it, so pypdf reads it from a copy that PDFium has repaired and decrypted.
    """
    file = io.BytesIO()
    if b"/UserUnit" in data or b"/ObjStm" in data:  # in the second, pages may be compressed
        copy = pypdfium2.PdfDocument.new()
        copy.import_pages(document)
        copy.save(file)
    if b"/UserUnit" not in file.getvalue():
        return [1] * len(document)
    from pypdf import PdfReader
    from pypdf.generic import NullObject

    units = [page.get("/UserUnit", NullObject()).get_object() for page in PdfReader(file).pages]
    return [float(unit) if isinstance(unit, int | float) and unit > 0 else 1 for unit in units]


def text(data: bytes, *indices: int) -> bytes:
    """Return the text layer of these pages, in UTF-8."""
    with pypdfium2.PdfDocument(data) as document:
        return text_layer.pages_text(document, indices).encode(errors="replace")


def render(data: bytes, index: int, width: int, height: int) -> bytes:
    """Render a page as a PNG file, with an installed font if its own fonts are missing."""
    fonts.restart()
    image, letters, missing = render_page(data, index, width, height)
    if missing and (font := fonts.font_with(letters)):
        fonts.restart(substitute=font)
        image, _, missing = render_page(data, index, width, height)
    if missing:
        raise JobRefused(f"page {index + 1} of this PDF {fonts.refusal(missing)}")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def render_page(data: bytes, index: int, width: int, height: int) -> tuple[Image.Image, set[str], set[str]]:
    """Return the image, the letters whose fonts are not embedded, and those of them that are missing."""
    with pypdfium2.PdfDocument(data) as document:
        start_forms(document)
        page = document[index]
        stamp_orphaned_widgets(document, page)
        page_width, page_height = page.get_size()
        scale = min((width - EPSILON) / page_width, (height - EPSILON) / page_height)
        image = page.render(scale).to_pil().convert("RGB")
        if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
            page.close()
            page = document[index]  # whose text now has that of its fields and notes
        letters, missing = fonts.substituted_letters(page, index + 1)
    return image if image.size == (width, height) else image.resize((width, height)), letters, missing


def start_forms(document: pypdfium2.PdfDocument) -> None:
    """Have form fields rendered. pypdfium2's `init_forms` skips a page that was split from its form."""
    settings = raw.FPDF_FORMFILLINFO(version=2)
    document.formenv = pypdfium2.PdfFormEnv(raw.FPDFDOC_InitFormFillEnvironment(document, settings), settings)


def stamp_orphaned_widgets(document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage) -> None:
    """Turn each widget that has lost its form field into a stamp, so that PDFium still renders it."""
    stamp = ctypes.create_string_buffer("Stamp\0".encode("utf-16-le"))
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        is_widget = raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_WIDGET
        if is_widget and raw.FPDFAnnot_GetFormFieldType(document.formenv, annotation) <= 0:
            raw.FPDFAnnot_SetStringValue(annotation, b"Subtype", ctypes.cast(stamp, raw.FPDF_WIDESTRING))
        raw.FPDFPage_CloseAnnot(annotation)
