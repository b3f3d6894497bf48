"""LLaVA-NeXT: the overview, then the best grid, read across its tiles line by line without the padding."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import PIL.Image
from PIL.Image import Image
from transformers.image_processing_utils import select_best_resolution
from transformers.models.llava_next.image_processing_pil_llava_next import LlavaNextImageProcessorPil

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families.geometry import WHOLE, Detail, Layout, Piece, Size, load_processor, region, require

# For each tower, the one strategy that leaves a square of patches.
STRATEGIES = {"clip_vision_model": "default", "siglip_vision_model": "full"}


def fit(size: Size, canvas: Size) -> Size:
    """The image's size on the canvas, at the same aspect."""
    across, down = canvas[0] / size[0], canvas[1] / size[1]
    if across < down:
        return canvas[0], min(math.ceil(size[1] * across), canvas[1])
    return min(math.ceil(size[0] * down), canvas[0]), canvas[1]


def unpadded(size: Size, patches: Size) -> tuple[range, range]:
    """The columns and lines of the canvas's patches that are kept. Either may be empty."""

    def middle(length: int, covered: float) -> range:
        padding = (length - int(round(covered, 7))) // 2
        return range(padding, length - padding)

    (width, height), (columns, lines) = size, patches
    if width / height > columns / lines:
        return range(columns), middle(lines, height * (columns / width))
    return middle(columns, width * (lines / height)), range(lines)


class Cutter:
    marker = placeholder = "<image>"
    bidirectional = False

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        cutting = ["image_grid_pinpoints"]
        self.processor = load_processor(checkpoint, LlavaNextImageProcessorPil, overrides, cutting)
        config, vision = checkpoint.config, checkpoint.config.vision_config
        if vision.model_type not in STRATEGIES:
            raise SetupError(f"The tower {vision.model_type!r} is not one of {', '.join(STRATEGIES)}.")
        require(config, vision_feature_select_strategy=STRATEGIES[vision.model_type])
        require(vision, num_channels=3)
        self.side = side = vision.image_size
        self.patches = side // vision.patch_size  # along a tile's edge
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
        most = 0 if detail == "low" else ((max_tiles or math.inf) - 1) * self.side**2
        most = max(most, min(map(math.prod, self.canvases)))
        allowed = [canvas for canvas in self.canvases if math.prod(canvas) <= most]
        height, width = select_best_resolution(size[::-1], allowed)
        grid = width // self.side, height // self.side
        pieces = tuple(self._pieces(size, *grid))
        scaled, side = fit(size, (width, height)), self.side
        left, top = (width - scaled[0]) // 2, (height - scaled[1]) // 2
        corners = [(x - left, y - top) for y in range(0, height, side) for x in range(0, width, side)]
        return Layout(
            tiles=(self.largest_tile,) * (1 + math.prod(grid)),
            regions=(WHOLE, *(region((x, y, x + side, y + side), scaled) for x, y in corners)),
            text=self.placeholder * sum(piece.count for piece in pieces),
            pieces=pieces,
            steps=(scaled, (width, height)),
        )

    def _pieces(self, size: Size, across: int, down: int) -> Iterator[Piece]:
        edge = self.patches
        yield Piece(0, 0, edge**2)
        columns, lines = unpadded(size, (across * edge, down * edge))
        for line in lines:
            for column in range(across):
                start, stop = max(columns.start - column * edge, 0), min(columns.stop - column * edge, edge)
                if start < stop:
                    yield Piece(1 + line // edge * across + column, line % edge * edge + start, stop - start)
            yield Piece(0, edge**2, 1)  # the newline, which the tower puts after each tile's rows

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        scaled, (width, height) = layout.steps
        side, resample = self.side, self.processor.resample
        canvas = PIL.Image.new("RGB", (width, height))
        canvas.paste(image.resize(scaled, resample), ((width - scaled[0]) // 2, (height - scaled[1]) // 2))
        corners = [(x, y) for y in range(0, height, side) for x in range(0, width, side)]
        tiles = [canvas.crop((x, y, x + side, y + side)) for x, y in corners]
        return [image.resize(self.largest_tile, resample), *tiles]

    def accepts(self, tile: Size) -> bool:
        return tile == self.largest_tile
