"""An image's rows from the caller → its place in the prompt, and one tile that holds the rows."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import WHOLE, Detail, Geometry, Layout, Piece, Size
from chiasm_core.protocol.messages import Tile
from chiasm_core.settings import Api
from chiasm_gateway.conversation import Attachment
from chiasm_gateway.media.cutting import PlannedImage
from chiasm_gateway.media.images import data_urls
from chiasm_gateway.media.images.pages import Page
from chiasm_gateway.media.tensors import Array, read_arrays

ROWS, SIZE, GRID = "image_embeds", "image_sizes", "image_grid_thw"  # as transformers and vLLM name them
# Towers stay far below this. Above it a layer could overflow, and leave NaNs in KV blocks that others reuse.
LARGEST_VALUE = 2**14
DETAILS: tuple[Detail, ...] = ("auto", "high", "low")


class Embeddings:
    def __init__(self, settings: Api, row_width: int) -> None:
        self.settings = settings
        self.row_width = row_width

    def require_allowed(self, where: str | None = None) -> None:
        if not self.settings.enable_mm_embeds:
            raise RequestError("embeddings are off, as the server has no --enable-mm-embeds.", where)

    async def plan(self, part: Attachment, geometry: Geometry, charge: Callable[[int], None]) -> PlannedImage:
        self.require_allowed(part.where)
        charge(3 * len(part.source))  # the rows in float32, and the message that takes them to an encoder
        try:
            return await asyncio.to_thread(self._plan, part, geometry)
        except RequestError as error:
            raise type(error)(error.reason, part.where, error.code) from None

    def _plan(self, part: Attachment, geometry: Geometry) -> PlannedImage:
        arrays = arrays_at(part.source)
        for name, value in (part.embeds or {}).items():
            arrays[name] = only_array(arrays_at(value), name) if isinstance(value, str) else np.array(value)
        size, layout, tile = place_rows(geometry, arrays, self.row_width, self.settings.max_pixels)
        return PlannedImage(b"", "", Page(0, *size, memory=0), part.where, layout, rows=tile)


def arrays_at(url: str) -> dict[str, Array]:
    if not data_urls.HEADER.match(url):
        raise RequestError("send the file itself in base64, and not a URL.")
    return read_arrays(data_urls.read_clean(url) or data_urls.read_any(url, ""))


def only_array(arrays: Mapping[str, Array], name: str) -> Array:
    """The one of that name, or else the one that has no other meaning."""
    if name in arrays:
        return arrays[name]
    if len(others := [array for key, array in arrays.items() if key not in (ROWS, SIZE, GRID)]) != 1:
        raise RequestError(f"the file has {len(arrays)} tensors, and none is named {name}.")
    return others[0]


def count_rows(layout: Layout) -> int:
    return sum(piece.count for piece in layout.pieces)


def checked_rows(rows: Array, width: int) -> Array:
    # Leading axes may count the image itself, or its tiles.
    if rows.ndim < 2 or rows.shape[-1] != width or not rows.size:
        raise RequestError(
            f"the rows have the shape {list(rows.shape)}, and this model takes [rows, {width}]."
        )
    if rows.dtype.kind != "f":
        raise RequestError(f"the rows are {rows.dtype.name}. Send floating-point numbers.")
    largest = float(np.maximum(rows.max(), -rows.min()))
    if not math.isfinite(largest):
        raise RequestError("the rows hold values that are not finite.")
    if largest > LARGEST_VALUE:
        raise RequestError(f"the rows hold a value of {largest:g}, and the limit is {LARGEST_VALUE}.")
    return np.ascontiguousarray(rows, np.float32).reshape(-1, width)


def numbers(array: Array, name: str, meaning: tuple[str, ...]) -> list[int]:
    if array.size != len(meaning) or array.dtype.kind not in "iu" or array.min() < 1:
        raise RequestError(f"{name} must be [{', '.join(meaning)}] of one image, in positive whole numbers.")
    return [int(number) for number in array.flat]


def layouts_of(geometry: Geometry, size: Size) -> Iterator[Layout]:
    """Every way in which some `detail` and `max_tiles` would cut such an image."""
    for detail in DETAILS:
        yield (finest := geometry.plan(size, detail, None))
        for max_tiles in range(len(finest.tiles) - 1, 0, -1):
            yield geometry.plan(size, detail, max_tiles)


def layout_for_size(geometry: Geometry, size: Size, count: int) -> Layout:
    counts = set()
    for layout in layouts_of(geometry, size):
        if count_rows(layout) == count:
            return layout
        counts.add(count_rows(layout))
    raise RequestError(
        f"there are {count} rows, and an image {size[0]} wide and {size[1]} high has "
        f"{' or '.join(map(str, sorted(counts)))}. {SIZE} is [height, width]."
    )


def layout_for_grid(geometry: Geometry, grid: list[int], count: int) -> Layout:
    sample = geometry.plan((512, 512), "low", None)
    if not sample.pieces[0].grid:
        raise RequestError(f"this model's images have no {GRID}. Send {SIZE}, as [height, width].")
    (frames, height, width), merge = grid, geometry.processor.merge_size
    lines, columns = height // merge, width // merge
    if frames != 1 or height % merge or width % merge or lines * columns != count:
        raise RequestError(
            f"there are {count} rows, which does not fit the grid {grid}. An image's is [1, height, width] "
            f"in patches, and {merge} x {merge} patches make a row."
        )
    text = sample.text.replace(geometry.placeholder * count_rows(sample), geometry.placeholder * count)
    return replace(sample, text=text, pieces=(Piece(0, 0, count, (lines, columns)),))


def place_rows(
    geometry: Geometry, arrays: Mapping[str, Array], width: int, max_pixels: int
) -> tuple[Size, Layout, Tile]:
    """The image's size, its layout with all rows taken in order from one tile, and that tile."""
    rows, size = checked_rows(only_array(arrays, ROWS), width), None
    if SIZE in arrays:
        height, across = numbers(arrays[SIZE], SIZE, ("height", "width"))
        if math.prod(size := (across, height)) > max_pixels:
            raise RequestError(
                f"{SIZE} makes {math.prod(size)} pixels, and the limit is {max_pixels} (--max-pixels)."
            )
    if GRID in arrays:
        grid = numbers(arrays[GRID], GRID, ("1", "height", "width"))
        layout, patch = layout_for_grid(geometry, grid, len(rows)), geometry.processor.patch_size
        size = size or (grid[2] * patch, grid[1] * patch)
    elif size:
        layout = layout_for_size(geometry, size, len(rows))
    else:
        raise RequestError(
            f'the rows need a size or grid. Send {{"{ROWS}": BASE64, "{SIZE}": [height, width]}}.'
        )
    pieces, first_embedding = [], 0
    for piece in layout.pieces:
        pieces.append(replace(piece, tile=0, first_row=first_embedding))
        first_embedding += piece.count
    layout = replace(layout, tiles=(size,), regions=(WHOLE,), pieces=tuple(pieces))
    return size, layout, Tile(width, len(rows), rows.tobytes(), is_embeddings=True)


def describe(geometry: Geometry, size: Size, layout: Layout) -> dict[str, Any]:
    """What goes with an image's rows, so that `place_rows` finds the same layout."""
    facts = {SIZE: [size[1], size[0]]}
    if grid := layout.pieces[0].grid:
        facts[GRID] = [1, *(side * geometry.processor.merge_size for side in grid)]
    return facts
