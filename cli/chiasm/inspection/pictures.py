"""What a picture costs: its tiles, its rows and its tokens."""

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

UNLIMITED = 2**31  # a context, so that a prompt is counted however long it is


def size_of(picture: str, settings: InspectSettings) -> Size:
    """Of a file's first page, the way up that it is shown."""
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
    size: Size, geometry: Geometry, prompter: Prompter, row_bytes: int, settings: InspectSettings
) -> str:
    def tokens(*parts: Layout) -> int:
        return len(prompter.encode([Message("user", [*parts, "?"])], UNLIMITED))

    try:
        layout = geometry.plan(size, settings.detail, settings.max_tiles)
    except RequestError as error:
        return f"refused: {error}"
    rows = sum(piece.count for piece in layout.pieces)
    tiles = " and ".join(
        f"{count} tile{'s' * (count > 1)} of {width}x{height}"
        for (width, height), count in Counter(layout.tiles).items()
    )
    return f"{tokens(layout) - tokens():,} tokens; {tiles}; {rows:,} rows in {show_bytes(rows * row_bytes)}"
