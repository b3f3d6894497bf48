"""Reports what an image costs: its prompt tokens, tiles and embeddings."""

import re
from collections import Counter
from pathlib import Path

from chiasm.inspection.options import InspectSettings
from chiasm_core.errors import RequestError, SetupError
from chiasm_core.families.geometry import Geometry, Layout, Size
from chiasm_core.machine import show_bytes
from chiasm_gateway.conversation import Message
from chiasm_gateway.media.images import pages
from chiasm_gateway.prompt.prompter import Prompter

UNLIMITED = 2**31  # a context length, so that a prompt of any length is counted


def size_of(picture: str, settings: InspectSettings) -> Size:
    """The size that WIDTHxHEIGHT spells, or that of a file's first page after its EXIF rotation."""
    if match := re.fullmatch(r"([1-9]\d{0,5})\s*[xX\u00d7]\s*([1-9]\d{0,5})", picture.strip()):
        return int(match[1]), int(match[2])
    try:
        data = Path(picture).expanduser().read_bytes()
        page = pages.inspect(data, picture, settings.max_pixels, settings.max_images)[0]
    except OSError as error:
        raise SetupError(
            f"--image {picture} is neither WIDTHxHEIGHT nor a file: {error.strerror}."
        ) from error
    except RequestError as error:
        raise SetupError(f"--image {error}") from error
    return page.width, page.height


def describe_picture(
    size: Size, geometry: Geometry, prompter: Prompter, token_bytes: int, settings: InspectSettings
) -> str:
    def tokens(*parts: Layout) -> int:
        return len(prompter.encode([Message("user", [*parts, "?"])], UNLIMITED))

    try:
        layout = geometry.plan(size, settings.detail, settings.max_tiles)
    except RequestError as error:
        return f"refused: {error}"
    count = sum(piece.count for piece in layout.pieces)
    tiles = " and ".join(
        f"{n} tile{'s' * (n > 1)} of {width}x{height}" for (width, height), n in Counter(layout.tiles).items()
    )
    embeddings = f"{count:,} embeddings in {show_bytes(count * token_bytes)}"
    return f"{tokens(layout) - tokens():,} tokens; {tiles}; {embeddings}"
