"""LLaVA 1.5: one tile, which is the square in the middle of the image."""

from collections.abc import Mapping
from typing import Any

from PIL.Image import Image

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import (
    Detail,
    Geometry,
    Layout,
    Size,
    load_processor,
    region,
    require,
    whole_tiles,
)

MAX_SCALED_ASPECT = 32  # of a thinner image only the middle is scaled, since all of it could take gigabytes


class LlavaGeometry(Geometry):
    marker = placeholder = "<image>"

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import CLIPImageProcessorPil

        self.processor = load_processor(checkpoint, CLIPImageProcessorPil, overrides, [])
        vision = checkpoint.config.vision_config
        self.side = side = vision.image_size
        require(checkpoint.config, vision_feature_select_strategy="default")
        require(vision, num_channels=3)
        require(self.processor, do_resize=True, do_center_crop=True)
        require({"do_pad": bool(self.processor.do_pad)}, do_pad=False)
        require(self.processor.size, shortest_edge=side, longest_edge=None)
        require(self.processor.crop_size, height=side, width=side)
        self.tokens = (side // vision.patch_size) ** 2
        self.largest_tile = (side, side)

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        width, height = (int(self.side * length / min(size)) for length in size)
        left, top = (width - self.side) // 2, (height - self.side) // 2
        box = (left, top, left + self.side, top + self.side)
        return Layout(
            tiles=(self.largest_tile,),
            regions=(region(box, (width, height)),),
            text=self.placeholder * self.tokens,
            pieces=whole_tiles(1, self.tokens),
            steps=((width, height), box),
        )

    def cut(self, image: Image, layout: Layout) -> list[Image]:
        (scaled, box), resample = layout.steps, self.processor.resample
        if max(scaled) <= MAX_SCALED_ASPECT * self.side:
            return [image.resize(scaled, resample).crop(box)]
        left, top, right, bottom = (x * n for x, n in zip(layout.regions[0], image.size * 2, strict=True))
        return [image.resize(self.largest_tile, resample, (left, top, right, bottom))]


def stand_ins(config: Any) -> StandIns:
    side = config.vision_config.image_size
    settings = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    return StandIns("<image>", {"<image>": config.image_token_id}, settings)


FAMILY = Family(LlavaGeometry, tower="llava", stand_ins=stand_ins)
