"""Gemma 3: the image resized to one square tile, followed by its pan-and-scan crops."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import (
    WHOLE,
    Box,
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

# Checkpoints leave these settings null, and the processor then uses these values.
PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def pan_and_scan(size: Size, min_side: int, max_crops: int, min_ratio: float) -> list[Box]:
    """Crops that lie side by side along the longer edge. A nearly square or small image gets none."""
    long, short = max(size), min(size)
    count = min(max_crops, max(2, min(long // min_side, math.floor(long / short + 0.5))))
    step = math.ceil(long / count)
    if long / short < min_ratio or min(step, short) < min_side:
        return []
    runs = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(a, 0, b, short) if size[0] == long else (0, a, short, b) for a, b in runs]


def read_setting(processor: Any, name: str) -> Any:
    value, default = getattr(processor, name), PAN_AND_SCAN[name]
    if value is None:
        return default
    if type(value) not in (int, type(default)) or not value > 0:
        kind = "whole number" if isinstance(default, int) else "number"
        raise SetupError(f"The image setting {name} must be a positive {kind}, not {value!r}.")
    return value


class Gemma3Geometry(Geometry):
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    bidirectional = True

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import Gemma3ImageProcessorPil

        overridable = ["do_pan_and_scan", *PAN_AND_SCAN]
        self.processor = processor = load_processor(
            checkpoint, Gemma3ImageProcessorPil, overrides, overridable
        )
        vision, self.tokens_per_tile = checkpoint.config.vision_config, checkpoint.config.mm_tokens_per_image
        require(vision, model_type="siglip_vision_model", num_channels=3)
        require(processor, do_resize=True)
        require(processor.size, height=vision.image_size, width=vision.image_size)
        require_boolean(processor, "do_pan_and_scan")
        side, tokens = vision.image_size // vision.patch_size, self.tokens_per_tile
        if tokens not in [edge**2 for edge in range(1, side + 1) if side % edge == 0]:
            raise SetupError(f"{side} x {side} patches do not pool to mm_tokens_per_image, {tokens}.")
        self.min_side, self.max_crops, self.min_ratio = (read_setting(processor, x) for x in PAN_AND_SCAN)
        self.largest_tile = (vision.image_size, vision.image_size)

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        max_crops = min(self.max_crops, max_tiles - 1) if max_tiles else self.max_crops
        # If `max_tiles` leaves room for one crop, that crop would only repeat the image.
        split = should_split(detail, self.processor.do_pan_and_scan) and max_crops >= min(2, self.max_crops)
        boxes = pan_and_scan(size, self.min_side, max_crops, self.min_ratio) if split else []
        text = f"\n\n{self.marker}{self.placeholder * self.tokens_per_tile}<end_of_image>\n\n"
        if boxes:
            crops = " ".join([text] * len(boxes))
            text = f"Here is the original image {text} and here are some crops to help you see better {crops}"
        return Layout(
            tiles=(self.largest_tile,) * (1 + len(boxes)),
            regions=(WHOLE, *(region(box, size) for box in boxes)),
            text=text,
            pieces=whole_tiles(1 + len(boxes), self.tokens_per_tile),
            steps=tuple(boxes),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        views = chain([image], map(image.crop, layout.steps))
        return [view.resize(self.largest_tile, self.processor.resample) for view in views]


def stand_ins(config: Any) -> StandIns:
    ids = config.boi_token_id, config.image_token_id, config.eoi_token_id
    tokens = dict(zip(["<start_of_image>", "<image_soft_token>", "<end_of_image>"], ids, strict=True))
    settings = {"size": dict.fromkeys(["height", "width"], config.vision_config.image_size)}
    return StandIns("<start_of_image>", tokens, settings, "<start_of_turn>", "<end_of_turn>")


FAMILY = Family(Gemma3Geometry, tower="gemma3", stand_ins=stand_ins)
