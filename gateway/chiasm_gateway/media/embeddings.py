"""Validates the image embeddings that a caller sends, and works out their layout in the prompt."""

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
from chiasm_gateway.media.images.pages import Page
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.sources import data_urls
from chiasm_gateway.media.tensors import Array, read_arrays

EMBEDS, SIZE, GRID = "image_embeds", "image_sizes", "image_grid_thw"  # as transformers and vLLM name them
# Vision towers stay far below this. Above it a layer could overflow, and leave NaNs in shared KV blocks.
LARGEST_VALUE = 2**14
DETAILS: tuple[Detail, ...] = ("auto", "high", "low")


class Embeddings:
    def __init__(self, settings: Api, width: int) -> None:
        self.settings = settings
        self.width = width

    def require_allowed(self) -> None:
        if not self.settings.enable_mm_embeds:
            raise RequestError("embeddings are off, as the server has no --enable-mm-embeds.")

    async def plan(self, part: Attachment, geometry: Geometry, charge: Callable[[int], None]) -> PlannedImage:
        self.require_allowed()
        charge(3 * len(part.source))  # the float32 copy, and the message that takes it to an encoder
        return await asyncio.to_thread(self._plan, part, geometry)

    def _plan(self, part: Attachment, geometry: Geometry) -> PlannedImage:
        arrays = arrays_at(part.source)
        for name, value in (part.embeds or {}).items():
            arrays[name] = only_array(arrays_at(value), name) if isinstance(value, str) else np.array(value)
        size, layout, tile = layout_embeddings(geometry, arrays, self.width, self.settings.max_pixels)
        return PlannedImage(b"", "", Page(0, *size, memory=0), part.where, layout, embeddings=tile)


def arrays_at(url: str) -> dict[str, Array]:
    if not data_urls.HEADER.match(url):
        raise RequestError("send the file itself in base64, and not a URL.")
    return read_arrays(data_urls.decode(url))


def only_array(arrays: Mapping[str, Array], name: str) -> Array:
    """Return the array called `name`, or else the only one whose name has no other meaning."""
    if name in arrays:
        return arrays[name]
    if len(others := [array for key, array in arrays.items() if key not in (EMBEDS, SIZE, GRID)]) != 1:
        raise RequestError(f"the file has {len(arrays)} tensors, and none is named {name}.")
    return others[0]


def count_embeddings(layout: Layout) -> int:
    return sum(piece.count for piece in layout.pieces)


def validated(embeddings: Array, width: int) -> Array:
    # Leading axes may count the image itself, or its tiles.
    if embeddings.ndim < 2 or embeddings.shape[-1] != width or not embeddings.size:
        raise RequestError(
            f"the embeddings have the shape {list(embeddings.shape)}, and this model takes [tokens, {width}]."
        )
    if embeddings.dtype.kind != "f":
        raise RequestError(f"the embeddings are {embeddings.dtype.name}. Send floating-point numbers.")
    largest = float(np.maximum(embeddings.max(), -embeddings.min()))
    if not math.isfinite(largest):
        raise RequestError("the embeddings hold values that are not finite.")
    if largest > LARGEST_VALUE:
        raise RequestError(f"the embeddings hold a value of {largest:g}, and the limit is {LARGEST_VALUE}.")
    return np.ascontiguousarray(embeddings, np.float32).reshape(-1, width)


def numbers(array: Array, name: str, meaning: tuple[str, ...]) -> list[int]:
    if array.size != len(meaning) or array.dtype.kind not in "iu" or array.min() < 1:
        raise RequestError(f"{name} must be [{', '.join(meaning)}] of one image, in positive whole numbers.")
    return [int(number) for number in array.flat]


def layouts_of(geometry: Geometry, size: Size) -> Iterator[Layout]:
    """Yield every layout that some `detail` and `max_tiles` would give an image of this size."""
    for detail in DETAILS:
        yield (finest := geometry.plan(size, detail, None))
        for max_tiles in range(len(finest.tiles) - 1, 0, -1):
            yield geometry.plan(size, detail, max_tiles)


def layout_for_size(geometry: Geometry, size: Size, count: int) -> Layout:
    counts = set()
    for layout in layouts_of(geometry, size):
        if count_embeddings(layout) == count:
            return layout
        counts.add(count_embeddings(layout))
    raise RequestError(
        f"there are {count} embeddings, and an image {size[0]} wide and {size[1]} high has "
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
            f"there are {count} embeddings, which does not fit the grid {grid}. An image's is "
            f"[1, height, width] in patches, and {merge} x {merge} patches make a token."
        )
    text = sample.text.replace(geometry.placeholder * count_embeddings(sample), geometry.placeholder * count)
    return replace(sample, text=text, pieces=(Piece(0, 0, count, (lines, columns)),))


def layout_embeddings(
    geometry: Geometry, arrays: Mapping[str, Array], width: int, max_pixels: int
) -> tuple[Size, Layout, Tile]:
    """Return the image's size, a layout that reads the embeddings in order from one tile, and that tile."""
    embeddings, size = validated(only_array(arrays, EMBEDS), width), None
    if SIZE in arrays:
        height, across = numbers(arrays[SIZE], SIZE, ("height", "width"))
        if math.prod(size := (across, height)) > max_pixels:
            raise RequestError(
                f"{SIZE} makes {math.prod(size)} pixels, and the limit is {max_pixels} (--max-pixels)."
            )
    if GRID in arrays:
        grid = numbers(arrays[GRID], GRID, ("1", "height", "width"))
        layout, patch = layout_for_grid(geometry, grid, len(embeddings)), geometry.processor.patch_size
        size = size or (grid[2] * patch, grid[1] * patch)
    elif size:
        layout = layout_for_size(geometry, size, len(embeddings))
    else:
        raise RequestError(
            f'the embeddings need a size or grid. Send {{"{EMBEDS}": BASE64, "{SIZE}": [height, width]}}.'
        )
    pieces, first_embedding = [], 0
    for piece in layout.pieces:
        pieces.append(replace(piece, tile=0, first_row=first_embedding))
        first_embedding += piece.count
    layout = replace(layout, tiles=(size,), regions=(WHOLE,), pieces=tuple(pieces))
    return size, layout, Tile(width, len(embeddings), embeddings.tobytes(), is_embeddings=True)


def describe(geometry: Geometry, size: Size, layout: Layout) -> dict[str, Any]:
    """Return the fields to send beside an image's embeddings, from which their layout can be rebuilt."""
    facts = {SIZE: [size[1], size[0]]}
    if grid := layout.pieces[0].grid:
        facts[GRID] = [1, *(side * geometry.processor.merge_size for side in grid)]
    return facts
