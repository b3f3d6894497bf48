"""Gemma 3: the image as one square, then its pan-and-scan crops."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.Image import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families.geometry import (
    WHOLE,
    Box,
    Detail,
    Layout,
    Piece,
    Size,
    load_processor,
    region,
    require,
)

# Checkpoints leave these null.
DEFAULTS = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def pan_and_scan(size: Size, smallest: int, most: int, ratio: float) -> list[Box]:
    """Crops side by side along the longer edge, or none."""
    long, short = max(size), min(size)
    count = min(most, max(2, min(long // smallest, math.floor(long / short + 0.5))))
    step = math.ceil(long / count)
    if long / short < ratio or min(step, short) < smallest:
        return []
    runs = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(a, 0, b, short) if size[0] == long else (0, a, short, b) for a, b in runs]


def setting(processor: Any, name: str) -> Any:
    value, default = getattr(processor, name), DEFAULTS[name]
    if value is None:
        return default
    if type(value) not in (int, type(default)) or not value > 0:
        kind = "whole number" if isinstance(default, int) else "number"
        raise SetupError(f"The image setting {name} must be a positive {kind}, not {value!r}.")
    return value


class Cutter:
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    bidirectional = True

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        cutting = ["do_pan_and_scan", *DEFAULTS]
        self.processor = load_processor(checkpoint, Gemma3ImageProcessorPil, overrides, cutting)
        vision, self.rows = checkpoint.config.vision_config, checkpoint.config.mm_tokens_per_image
        require(vision, model_type="siglip_vision_model", num_channels=3)
        require(self.processor, do_resize=True)
        require(self.processor.size, height=vision.image_size, width=vision.image_size)
        patches = vision.image_size // vision.patch_size
        if self.rows not in [edge**2 for edge in range(1, patches + 1) if patches % edge == 0]:
            raise SetupError(
                f"{patches} x {patches} patches do not pool to mm_tokens_per_image, {self.rows}."
            )
        if not isinstance(self.processor.do_pan_and_scan, bool | None):
            raise SetupError("The image setting do_pan_and_scan must be true or false.")
        self.smallest, self.most, self.ratio = (setting(self.processor, name) for name in DEFAULTS)
        self.largest_tile = (vision.image_size, vision.image_size)

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        scan = self.processor.do_pan_and_scan if detail == "auto" else detail == "high"
        most = min(self.most, max_tiles - 1) if max_tiles else self.most
        # A cap that leaves one crop would only repeat the image.
        boxes = (
            pan_and_scan(size, self.smallest, most, self.ratio) if scan and most >= min(2, self.most) else []
        )
        text = f"\n\n{self.marker}{self.placeholder * self.rows}<end_of_image>\n\n"
        if boxes:
            crops = " ".join([text] * len(boxes))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Layout(
            tiles=(self.largest_tile,) * (1 + len(boxes)),
            regions=(WHOLE, *(region(box, size) for box in boxes)),
            text=text,
            pieces=tuple(Piece(tile, 0, self.rows) for tile in range(1 + len(boxes))),
            steps=tuple(boxes),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        tile, resample = self.largest_tile, self.processor.resample
        return [
            image.resize(tile, resample),
            *(image.crop(box).resize(tile, resample) for box in layout.steps),
        ]

    def accepts(self, tile: Size) -> bool:
        return tile == self.largest_tile
