"""Idefics3, SmolVLM and granite-docling: a grid of square tiles, then an overview of the whole image."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import (
    Detail,
    Geometry,
    Layout,
    Size,
    grid_and_overview,
    grid_boxes,
    load_processor,
    require,
    require_boolean,
    should_split,
    whole_tiles,
)

FENCE = "<fake_token_around_image>"
LONGEST_EDGE = 4096


def fit(size: Size, edge: int) -> Size:
    """Scales the longer side to `edge` and makes the other even, rounding as transformers does."""

    def scaled(size: Size, edge: int, multiple: int) -> Size:
        aspect = size[0] / size[1]
        other = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
        other = max(1, other + -other % multiple)
        return (edge, other) if aspect >= 1 else (other, edge)

    size = scaled(size, edge, 2)
    return scaled(size, LONGEST_EDGE, 1) if max(size) > LONGEST_EDGE else size


def grid_of(size: Size, side: int) -> Size:
    """The columns and rows of square tiles that cover an image of `size`."""
    aspect = size[0] / size[1]
    along = math.ceil(max(size) / side)
    other = int(along * side / aspect) if aspect >= 1 else int(along * side * aspect)
    across = max(1, math.ceil(other / side))
    return (along, across) if aspect >= 1 else (across, along)


class Idefics3Geometry(Geometry):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import Idefics3ImageProcessorPil

        overridable = ["do_image_splitting", "do_resize", "size"]
        self.processor = load_processor(checkpoint, Idefics3ImageProcessorPil, overrides, overridable)
        require(self.processor.size, height=None, width=None, shortest_edge=None)
        require_boolean(self.processor, "do_image_splitting", "do_resize")
        if type(edge := self.processor.size.longest_edge) is not int or edge < 1:
            raise SetupError(f"The image setting size needs a positive whole longest_edge, not {edge!r}.")
        vision = checkpoint.config.vision_config
        require(self.processor, max_image_size={"longest_edge": vision.image_size})
        self.side = vision.image_size
        self.largest_tile = (self.side, self.side)
        self.tokens_per_tile = (self.side // vision.patch_size // checkpoint.config.scale_factor) ** 2

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        scaled = fit(size, self.processor.size.longest_edge) if self.processor.do_resize else size
        split = should_split(detail, self.processor.do_image_splitting)
        columns, rows = grid_of(scaled, self.side) if split else (1, 1)
        while max_tiles and columns * rows >= max(2, max_tiles):
            scaled = fit(size, (max(columns, rows) - 1) * self.side)
            columns, rows = grid_of(scaled, self.side)

        body, text, regions = self.placeholder * self.tokens_per_tile, "", grid_and_overview(columns, rows)
        if columns * rows > 1:
            for row in range(1, rows + 1):
                text += "".join(f"{FENCE}<row_{row}_col_{c + 1}>{body}" for c in range(columns)) + "\n"
            text += "\n"
        return Layout(
            tiles=(self.largest_tile,) * len(regions),
            regions=regions,
            text=f"{text}{FENCE}<global-img>{body}{FENCE}",
            pieces=whole_tiles(len(regions), self.tokens_per_tile),
            steps=(scaled, columns, rows),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        (scaled, columns, rows), side, resample = layout.steps, self.side, self.processor.resample
        image = image.resize(scaled, resample).resize((columns * side, rows * side), resample)
        if len(layout.tiles) == 1:
            return [image]
        return [*map(image.crop, grid_boxes(image.size, side)), image.resize((side, side), resample)]


def stand_ins(config: Any) -> StandIns:
    side = config.vision_config.image_size
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = {"<image>": config.image_token_id, **dict.fromkeys([FENCE, "<global-img>", *grid])}
    settings = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    return StandIns("<image>", tokens, settings)


FAMILY = Family(Idefics3Geometry, tower="idefics3", stand_ins=stand_ins)
