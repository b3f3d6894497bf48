"""Idefics2: the image at its own aspect ratio, preceded by its four quadrants if it is split."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns, gated_block
from chiasm_core.families.geometry import (
    Detail,
    Geometry,
    Layout,
    Size,
    load_processor,
    region,
    require,
    require_boolean,
    should_split,
    whole_tiles,
)

FENCE = "<fake_token_around_image>"
# Adjacent tiles share a fence token, even across images, and a word that follows one gets a space.
SEAMS = ((FENCE * 2, FENCE), (rf"{FENCE}(?=[^\s<])", f"{FENCE} "))


def fit(size: Size, shortest: int, longest: int) -> Size:
    """Shrinks to `longest` at the same aspect ratio, then stretches each side to at least `shortest`."""
    width, height = size
    if max(size) > longest:
        aspect = width / height
        width, height = (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)
    return max(width, shortest), max(height, shortest)


class Idefics2Geometry(Geometry):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import Idefics2ImageProcessorPil

        overridable = ["do_image_splitting", "size"]
        self.processor = load_processor(checkpoint, Idefics2ImageProcessorPil, overrides, overridable)
        vision, size = checkpoint.config.vision_config, self.processor.size
        require(self.processor, do_resize=True)
        require(vision, num_channels=3)
        require_boolean(self.processor, "do_image_splitting")
        edges: list[Any] = [getattr(size, name, None) for name in ("shortest_edge", "longest_edge")]
        if not (all(type(edge) is int for edge in edges) and vision.patch_size <= edges[0] <= edges[1]):
            raise SetupError(
                f"The image setting size needs a whole shortest_edge of at least {vision.patch_size}, "
                "and a longest_edge that is no shorter."
            )
        self.shortest, self.longest = edges
        self.largest_tile = (self.longest, self.longest)
        self.tokens_per_tile = checkpoint.config.perceiver_config.resampler_n_latents

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        width, height = size
        boxes = [(0, 0, width, height)]
        split = should_split(detail, self.processor.do_image_splitting)
        if split and (max_tiles or 5) >= 5 and min(size) > 1:  # an image one pixel thin has no quadrants
            x, y = width // 2, height // 2
            boxes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height), *boxes]
        return Layout(
            tiles=tuple(fit((x1 - x0, y1 - y0), self.shortest, self.longest) for x0, y0, x1, y1 in boxes),
            regions=tuple(region(box, size) for box in boxes),
            text=FENCE + (self.placeholder * self.tokens_per_tile + FENCE) * len(boxes),
            pieces=whole_tiles(len(boxes), self.tokens_per_tile),
            steps=tuple(boxes[:-1]),
            seams=SEAMS,
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        views = zip(chain(map(image.crop, layout.steps), [image]), layout.tiles, strict=True)
        return [view.resize(tile, self.processor.resample) for view, tile in views]

    def accepts(self, tile: Size) -> bool:
        return all(self.shortest <= edge <= self.longest for edge in tile)


def stand_ins(config: Any) -> StandIns:
    side = config.vision_config.image_size
    settings = {"size": {"shortest_edge": min(378, side), "longest_edge": side}}
    return StandIns("<image>", {"<image>": config.image_token_id, FENCE: None}, settings)


FAMILY = Family(Idefics2Geometry, tower="idefics2", tower_block=gated_block, stand_ins=stand_ins)
