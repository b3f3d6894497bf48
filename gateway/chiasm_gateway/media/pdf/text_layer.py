"""Extracts a PDF's text layer, as a guess at what a model will write when it reads the pages."""

import re
import time
from collections.abc import Iterable
from contextlib import closing

import pypdfium2

MAX_CHARACTERS = 2**18
MAX_SECONDS = 1  # after which no further page is read
SOFT_HYPHEN = re.compile("[\x02\ufffe\xad]")  # PDFium's marks for a hyphen that ended a line, and Unicode's
FULL_LINE = 0.7  # of the length of its longer neighbour. A shorter line ends a paragraph.


def page_text(page: pypdfium2.PdfPage) -> str:
    """The page's text with each paragraph on one line, as models write it."""
    with closing(page.get_textpage()) as layer:
        text = layer.get_text_range(0, min(layer.count_chars(), MAX_CHARACTERS))
    lines = [" ".join(line.split()) for line in SOFT_HYPHEN.sub("", text).splitlines() if line.strip()]
    lengths = [0, *map(len, lines), 0]
    return "".join(
        line + (" " if len(line) >= FULL_LINE * min(90, max(before, after)) else "\n")
        for line, before, after in zip(lines, lengths, lengths[2:], strict=False)
    ).strip()


def pages_text(document: pypdfium2.PdfDocument, indices: Iterable[int]) -> str:
    """The text of these pages, as far as the limits on its length and on time allow."""
    text, deadline = "", time.process_time() + MAX_SECONDS
    for index in indices:
        with closing(document[index]) as page:
            text += page_text(page) + "\n"
        if len(text) > MAX_CHARACTERS or time.process_time() > deadline:
            break
    return text[:MAX_CHARACTERS].strip()
