"""Pixtral and Mistral 3: the whole image is one tile, at its own size."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL.Image import Image, fromarray
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.families.geometry import WHOLE, Detail, Layout, Piece, Size, load_processor, require

BREAK, END = "[IMG_BREAK]", "[IMG_END]"
LOW_EDGE = 512
SHARPNESS = -0.75  # of OpenCV's cubic kernel


def resize_as_mistral(image: Image, size: Size) -> Image:
    """OpenCV's cubic resize, to the nearest byte. Unlike Pillow's it reads four neighbours at any scale."""
    pixels, a = np.asarray(image), SHARPNESS
    # The axis that shrinks most goes first, so that a thin image never grows in between.
    for axis, new in sorted(enumerate(size[::-1]), key=lambda pair: pair[1] / pixels.shape[pair[0]]):
        old = pixels.shape[axis]
        centres = (np.arange(new) + 0.5) * (old / new) - 0.5
        total = np.zeros((*pixels.shape[:axis], new, *pixels.shape[axis + 1 :]), np.float32)
        for offset in range(-1, 3):
            taps = np.floor(centres).astype(int) + offset
            d = abs(taps - centres)
            shares = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
            shares = shares.astype(np.float32).reshape(-1, *[1] * (2 - axis))
            total += pixels.take(taps, axis, mode="clip") * shares
        pixels = total
    return fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def check_overrides(overrides: Mapping[str, Any], most: int) -> None:
    if unknown := sorted(set(overrides) - {"size"}):
        raise SetupError(f"--mm-processor-kwargs cannot set {unknown[0]}. It can set size.")
    size = overrides.get("size", {"longest_edge": most})
    edge = size.get("longest_edge") if isinstance(size, dict) and len(size) == 1 else None
    if type(edge) is not int or not 1 <= edge <= most:
        raise SetupError(
            f'--mm-processor-kwargs sets size to {size!r}. Give {{"longest_edge": N}}, N from 1 to {most}.'
        )


class Cutter:
    marker = placeholder = "[IMG]"
    bidirectional = False

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        config, vision = checkpoint.config, checkpoint.config.vision_config
        require(config, vision_feature_layer=-1, vision_feature_select_strategy="full")
        require(vision, num_channels=3)
        require(SimpleNamespace(**vision.rope_parameters), rope_type="axial")
        check_overrides(overrides, vision.image_size)
        merge = config.spatial_merge_size if config.model_type == "mistral3" else 1
        self.step = vision.patch_size * merge  # the side of what becomes one row
        self.as_mistral = checkpoint.mistral_prompts
        if self.as_mistral:
            tekken = checkpoint.read("tekken.json")
            if not (images := tekken.get("multimodal") or tekken.get("image")):
                raise SetupError(f"The tekken.json of {checkpoint.name} has no image settings.")
            settings = SimpleNamespace(**{"spatial_merge_size": 1} | images)
            require(settings, image_patch_size=vision.patch_size, spatial_merge_size=merge)
            # transformers' default mean and deviation are mistral_common's.
            own = {"size": {"longest_edge": settings.max_image_size}}
            self.processor = PixtralImageProcessorPil(**own | dict(overrides))
        else:
            settings = SimpleNamespace(**checkpoint.read("processor_config.json"))
            require(settings, patch_size=vision.patch_size, spatial_merge_size=merge)
            require(settings, image_token=self.marker, image_break_token=BREAK, image_end_token=END)
            self.processor = load_processor(checkpoint, PixtralImageProcessorPil, overrides, ["size"])
            require(self.processor, do_resize=True)
            require(SimpleNamespace(do_center_crop=bool(self.processor.do_center_crop)), do_center_crop=False)
            require(self.processor.size, height=None, width=None, shortest_edge=None)
        self.edge = self.processor.size.longest_edge
        self.largest_tile = self.plan((self.edge, self.edge), "auto", None).tiles[0]

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        ratio = max(1, max(size) / (min(self.edge, LOW_EDGE) if detail == "low" else self.edge))
        scaled = [round(side / ratio) if self.as_mistral else int(side / ratio) for side in size]
        columns, rows = (max(1, math.ceil(side / self.step)) for side in scaled)
        return Layout(
            tiles=((columns * self.step, rows * self.step),),
            regions=(WHOLE,),
            text=BREAK.join([self.placeholder * columns] * rows) + END,
            pieces=tuple(Piece(0, row * columns, columns) for row in range(rows)),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        [size] = layout.tiles
        return [
            resize_as_mistral(image, size) if self.as_mistral else image.resize(size, self.processor.resample)
        ]

    def accepts(self, tile: Size) -> bool:
        return all(0 < side <= self.largest_tile[0] and side % self.step == 0 for side in tile)
