"""Idefics2: the image at its own aspect, after its four quadrants if it is split."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image
from transformers.models.idefics2.image_processing_pil_idefics2 import Idefics2ImageProcessorPil

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families.geometry import Detail, Layout, Piece, Size, load_processor, region, require

FENCE = "<fake_token_around_image>"
# Neighbouring tiles share a fence, even across images, and a word after one gets a space.
SEAMS = ((FENCE * 2, FENCE), (rf"{FENCE}(?=[^\s<])", f"{FENCE} "))


def fit(size: Size, shortest: int, longest: int) -> Size:
    """Shrinks to `longest` at the same aspect, then stretches each side to at least `shortest`."""
    width, height = size
    if max(size) > longest:
        aspect = width / height
        width, height = (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)
    return max(width, shortest), max(height, shortest)


class Cutter:
    marker = placeholder = "<image>"
    bidirectional = False

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        cutting = ["do_image_splitting", "size"]
        self.processor = load_processor(checkpoint, Idefics2ImageProcessorPil, overrides, cutting)
        vision, size = checkpoint.config.vision_config, self.processor.size
        require(self.processor, do_resize=True)
        require(vision, num_channels=3)
        if not isinstance(self.processor.do_image_splitting, bool | None):
            raise SetupError("The image setting do_image_splitting must be true or false.")
        edges: list[Any] = [getattr(size, name, None) for name in ("shortest_edge", "longest_edge")]
        if not (all(type(edge) is int for edge in edges) and vision.patch_size <= edges[0] <= edges[1]):
            raise SetupError(
                f"The image setting size needs a whole shortest_edge of at least {vision.patch_size}, "
                "and a longest_edge that is no shorter."
            )
        self.shortest, self.longest = edges
        self.largest_tile = (self.longest, self.longest)
        self.rows = checkpoint.config.perceiver_config.resampler_n_latents

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        width, height = size
        boxes = [(0, 0, width, height)]
        split = self.processor.do_image_splitting if detail == "auto" else detail == "high"
        if split and (max_tiles or 5) >= 5 and min(size) > 1:  # a single line of pixels has no quadrants
            x, y = width // 2, height // 2
            boxes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height), *boxes]
        return Layout(
            tiles=tuple(fit((x1 - x0, y1 - y0), self.shortest, self.longest) for x0, y0, x1, y1 in boxes),
            regions=tuple(region(box, size) for box in boxes),
            text=FENCE + (self.placeholder * self.rows + FENCE) * len(boxes),
            pieces=tuple(Piece(tile, 0, self.rows) for tile in range(len(boxes))),
            steps=tuple(boxes[:-1]),
            seams=SEAMS,
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        resample = self.processor.resample
        quadrants = zip(layout.steps, layout.tiles, strict=False)
        tiles = [image.crop(box).resize(tile, resample) for box, tile in quadrants]
        return [*tiles, image.resize(layout.tiles[-1], resample)]

    def accepts(self, tile: Size) -> bool:
        return all(self.shortest <= edge <= self.longest for edge in tile)
