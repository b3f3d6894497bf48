"""Turns each OCR model's own markup into Markdown, and detects answers that loop."""

import re

from docling.utils.chandra_utils import parse_chandra_html
from docling_core.types.doc.base import Size
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument

WITH_HEADERS_AND_FOOTERS = {ContentLayer.BODY, ContentLayer.FURNITURE}
CODE_FENCE = re.compile(r"```(?:markdown|md)\n(.*)\n```", re.DOTALL)
FRONT_MATTER = re.compile(r"\A---\n.*?\n---(?:\n|\Z)", re.DOTALL)
GROUNDING = re.compile(r"<\|ref\|>.*?<\|/ref\|><\|det\|>.*?<\|/det\|>\n?")
# Coordinates keep changing while a model loops, so they are left out of the comparison.
COORDINATES = re.compile(r'<loc_\d+>|<\|det\|>.*?<\|/det\|>|data-bbox="[^"]*"')
TAG = re.compile(r"<[^<>]*>")

LOOP_REPEATS, LOOP_CHARACTERS, LONGEST_LOOP = 20, 1000, 1000
# One unit repeated. Matches are tried only every so often, since a loop is much longer than that stride.
LOOP = re.compile(rf"(.{{1,{LONGEST_LOOP}}}?)\1{{{LOOP_REPEATS - 1},}}", re.DOTALL)


def from_markdown(answer: str) -> str:
    """General models often wrap the whole page in a code fence."""
    fenced = CODE_FENCE.fullmatch(answer.strip())
    return fenced[1] if fenced else answer


def from_front_matter(answer: str) -> str:
    return FRONT_MATTER.sub("", from_markdown(answer).lstrip())


def from_grounded_markdown(answer: str) -> str:
    return GROUNDING.sub("", answer)


def from_doctags(answer: str) -> str:
    document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([answer], None))
    markdown = document.export_to_markdown(included_content_layers=WITH_HEADERS_AND_FOOTERS)
    if not markdown and TAG.sub("", answer).strip():
        raise ValueError("it is not in DocTags")
    return markdown


def from_layout_html(answer: str) -> str:
    document = parse_chandra_html(answer, Size(width=1000, height=1000), page_no=1)
    return document.export_to_markdown(included_content_layers=WITH_HEADERS_AND_FOOTERS)


def loops(answer: str) -> bool:
    """Whether the answer repeats some words at length. Empty table cells and dot leaders do not count."""
    text = TAG.sub("|", COORDINATES.sub("", answer))
    matches = filter(None, (LOOP.match(text, start) for start in range(0, len(text), LOOP_CHARACTERS // 10)))
    return any(len(match[0]) >= LOOP_CHARACTERS and any(map(str.isalpha, match[1])) for match in matches)
