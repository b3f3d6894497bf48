"""Measures a PDF's pages, or draws one."""

import io
import json
import math

import pypdfium2


def run(data: bytes, dpi: int, longest_edge: int, max_pages: int, index: int | None = None) -> bytes:
    """Page `index` as a PNG. Without one, JSON: the count of pages and their sizes, or that it is locked."""

    def measure(number: int) -> tuple[float, tuple[int, int]]:
        width, height = document.get_page_size(number)  # in points, as the page is shown
        scale = min(dpi / 72, longest_edge / max(width, height))
        return scale, (math.ceil(width * scale - 1e-6) or 1, math.ceil(height * scale - 1e-6) or 1)

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            return json.dumps({"locked": True}).encode()
        raise
    if index is None:
        count = len(document)
        sizes = [measure(number)[1] for number in range(count if count <= max_pages else 0)]
        return json.dumps({"count": count, "sizes": sizes}).encode()
    document.init_forms()  # or what was typed into a form is not drawn
    scale, size = measure(index)
    file = io.BytesIO()
    image = document[index].render(scale).to_pil().convert("RGB")
    image.crop((0, 0, *size)).save(file, "PNG", compress_level=1)
    return file.getvalue()
