"""Pixtral, Mistral 3 and Ministral 3: the whole image is one tile, at its own size."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families import Family, StandIns, gated_block
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Piece,
    Size,
    load_processor,
    require,
)

BREAK, END = "[IMG_BREAK]", "[IMG_END]"
LOW_DETAIL_EDGE = 512
CUBIC_A = -0.75  # the parameter of OpenCV's cubic kernel


def resize_as_opencv(image: Image, size: Size) -> Image:
    """mistral_common's cubic resize, rounded to bytes. Unlike Pillow's, it has four taps at any scale."""
    pixels, a = np.asarray(image), CUBIC_A
    # The axis that shrinks most goes first, so that a thin image never grows in between.
    for axis, new in sorted(enumerate(size[::-1]), key=lambda pair: pair[1] / pixels.shape[pair[0]]):
        old = pixels.shape[axis]
        centres = (np.arange(new) + 0.5) * (old / new) - 0.5
        total = np.zeros((*pixels.shape[:axis], new, *pixels.shape[axis + 1 :]), np.float32)
        for offset in range(-1, 3):
            taps = np.floor(centres).astype(int) + offset
            d = abs(taps - centres)
            weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
            weights = weights.astype(np.float32).reshape(-1, *[1] * (2 - axis))
            total += pixels.take(taps, axis, mode="clip") * weights
        pixels = total
    return PIL.Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def check_overrides(overrides: Mapping[str, Any], limit: int) -> None:
    if unknown := sorted(set(overrides) - {"size"}):
        raise SetupError(f"--mm-processor-kwargs cannot set {unknown[0]}. It can set size.")
    size = overrides.get("size", {"longest_edge": limit})
    edge = size.get("longest_edge") if isinstance(size, dict) and len(size) == 1 else None
    if type(edge) is not int or not 1 <= edge <= limit:
        raise SetupError(
            f'--mm-processor-kwargs sets size to {size!r}. Give {{"longest_edge": N}}, N from 1 to {limit}.'
        )


class PixtralGeometry(Geometry):
    marker = placeholder = "[IMG]"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import PixtralImageProcessorPil

        config, vision = checkpoint.config, checkpoint.config.vision_config
        require(vision, model_type="pixtral", num_channels=3)
        require(config, vision_feature_layer=-1, vision_feature_select_strategy="full")
        require(vision.rope_parameters, rope_type="axial")
        check_overrides(overrides, vision.image_size)
        merge = config.spatial_merge_size if config.model_type == "mistral3" else 1
        self.token_side = vision.patch_size * merge  # in pixels
        self.follows_mistral_common = checkpoint.mistral_prompts
        if self.follows_mistral_common:
            tekken = checkpoint.read("tekken.json")
            if not (images := tekken.get("multimodal") or tekken.get("image")):
                raise SetupError(f"The tekken.json of {checkpoint.name} has no image settings.")
            settings = {"spatial_merge_size": 1} | images
            require(settings, image_patch_size=vision.patch_size, spatial_merge_size=merge)
            # transformers' default mean and standard deviation are the same as mistral_common's.
            published = {"size": {"longest_edge": settings["max_image_size"]}}
            self.processor = PixtralImageProcessorPil(**published | dict(overrides))
        else:
            settings = checkpoint.read("processor_config.json")
            require(settings, patch_size=vision.patch_size, spatial_merge_size=merge)
            require(settings, image_token=self.marker, image_break_token=BREAK, image_end_token=END)
            self.processor = load_processor(checkpoint, PixtralImageProcessorPil, overrides, ["size"])
            require(self.processor, do_resize=True)
            require({"do_center_crop": bool(self.processor.do_center_crop)}, do_center_crop=False)
            require(self.processor.size, height=None, width=None, shortest_edge=None)
        self.edge = self.processor.size.longest_edge
        self.largest_tile = self.plan((self.edge, self.edge), "auto", None).tiles[0]

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        ratio = max(1, max(size) / (min(self.edge, LOW_DETAIL_EDGE) if detail == "low" else self.edge))
        scaled = [round(side / ratio) if self.follows_mistral_common else int(side / ratio) for side in size]
        columns, rows = (max(1, math.ceil(side / self.token_side)) for side in scaled)
        return Layout(
            tiles=((columns * self.token_side, rows * self.token_side),),
            regions=(WHOLE,),
            text=BREAK.join([self.placeholder * columns] * rows) + END,
            pieces=tuple(Piece(0, row * columns, columns) for row in range(rows)),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        if self.follows_mistral_common:
            return [resize_as_opencv(image, layout.tiles[0])]
        return super().cut(image, layout)

    def accepts(self, tile: Size) -> bool:
        return all(0 < side <= self.largest_tile[0] and side % self.token_side == 0 for side in tile)


def stand_ins(config: Any) -> StandIns:
    vision = config.vision_config
    others = [BREAK, END, "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]
    settings = {"size": {"longest_edge": vision.image_size}, "patch_size": vision.patch_size}
    tokens = {"[IMG]": config.image_token_id, **dict.fromkeys(others)}
    return StandIns("[IMG]", tokens, settings, "[INST]", "</s>")


FAMILY = Family(PixtralGeometry, tower="pixtral", tower_block=gated_block, stand_ins=stand_ins)
