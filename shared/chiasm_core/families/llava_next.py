"""LLaVA-NeXT: an overview, then the best-fitting grid, whose patches are read row by row across its tiles."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import PIL.Image
from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Piece,
    Size,
    grid_boxes,
    load_processor,
    region,
    require,
)

# For each tower, the only feature selection strategy that leaves a square of patches.
STRATEGIES = {"clip_vision_model": "default", "siglip_vision_model": "full"}


def fit(size: Size, canvas: Size) -> Size:
    """The image's size when it is scaled to fit the canvas at the same aspect ratio."""
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def unpadded(size: Size, patches: Size) -> tuple[range, range]:
    """The columns and rows of the canvas's patches that are not padding. Either range may be empty."""

    def middle(length: int, covered: float) -> range:
        padding = (length - int(round(covered, 7))) // 2
        return range(padding, length - padding)

    (width, height), (columns, rows) = size, patches
    if width / height > columns / rows:
        return range(columns), middle(rows, height * (columns / width))
    return middle(columns, width * (rows / height)), range(rows)


class LlavaNextGeometry(Geometry):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import LlavaNextImageProcessorPil

        overridable = ["image_grid_pinpoints"]
        self.processor = load_processor(checkpoint, LlavaNextImageProcessorPil, overrides, overridable)
        config, vision = checkpoint.config, checkpoint.config.vision_config
        if vision.model_type not in STRATEGIES:
            raise SetupError(f"The tower {vision.model_type!r} is not one of {', '.join(STRATEGIES)}.")
        require(config, vision_feature_select_strategy=STRATEGIES[vision.model_type])
        require(vision, num_channels=3)
        self.side = side = vision.image_size
        self.patches_per_side = side // vision.patch_size
        self.largest_tile = (side, side)
        square = {"height": side, "width": side}
        require(self.processor.size, **square if self.processor.size.height else {"shortest_edge": side})
        if self.processor.crop_size:
            require(self.processor.crop_size, **square)
        if not overrides:
            require(self.processor, image_grid_pinpoints=config.image_grid_pinpoints)

        def is_canvas(pair: Any) -> bool:
            edges = pair if isinstance(pair, list | tuple) else ()
            return len(edges) == 2 and all(type(e) is int and e > 0 and e % side == 0 for e in edges)

        self.canvases = self.processor.image_grid_pinpoints
        if not (isinstance(self.canvases, list) and self.canvases and all(map(is_canvas, self.canvases))):
            raise SetupError(
                f"The image setting image_grid_pinpoints must list [height, width] in multiples of {side}."
            )

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        from transformers.image_processing_utils import select_best_resolution

        max_area = 0 if detail == "low" else ((max_tiles or math.inf) - 1) * self.side**2
        max_area = max(max_area, min(map(math.prod, self.canvases)))
        allowed = [canvas for canvas in self.canvases if math.prod(canvas) <= max_area]
        height, width = select_best_resolution(size[::-1], allowed)
        pieces = tuple(self._pieces(size, width // self.side, height // self.side))
        scaled, boxes = fit(size, (width, height)), grid_boxes((width, height), self.side)
        x, y = (width - scaled[0]) // 2, (height - scaled[1]) // 2  # the padding to the left and above
        return Layout(
            tiles=(self.largest_tile,) * (1 + len(boxes)),
            regions=(WHOLE, *(region((x0 - x, y0 - y, x1 - x, y1 - y), scaled) for x0, y0, x1, y1 in boxes)),
            text=self.placeholder * sum(piece.count for piece in pieces),
            pieces=pieces,
            steps=(scaled, (width, height)),
        )

    def _pieces(self, size: Size, tiles_across: int, tiles_down: int) -> Iterator[Piece]:
        edge = self.patches_per_side
        yield Piece(0, 0, edge**2)
        columns, rows = unpadded(size, (tiles_across * edge, tiles_down * edge))
        for row in rows:
            for column in range(tiles_across):
                start, stop = max(columns.start - column * edge, 0), min(columns.stop - column * edge, edge)
                if start < stop:
                    tile = 1 + row // edge * tiles_across + column
                    yield Piece(tile, row % edge * edge + start, stop - start)
            yield Piece(0, edge**2, 1)  # the newline embedding, which the tower appends to every tile's

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        (scaled, (width, height)), resample = layout.steps, self.processor.resample
        canvas = PIL.Image.new("RGB", (width, height))
        canvas.paste(image.resize(scaled, resample), ((width - scaled[0]) // 2, (height - scaled[1]) // 2))
        tiles = map(canvas.crop, grid_boxes(canvas.size, self.side))
        return [image.resize(self.largest_tile, resample), *tiles]


def stand_ins(config: Any) -> StandIns:
    side, grids = config.vision_config.image_size, config.image_grid_pinpoints
    square = {"height": side, "width": side}
    settings = {"size": {"shortest_edge": side}, "crop_size": square, "image_grid_pinpoints": grids}
    return StandIns("<image>", {"<image>": config.image_token_id}, settings)


FAMILY = Family(LlavaNextGeometry, tower="llava_next", stand_ins=stand_ins)
