"""LightOnOCR: the whole image is one tile, as in Mistral 3, but with no tokens between or after its rows."""

import math
from collections.abc import Mapping
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import Family, StandIns, gated_block
from chiasm_core.families.geometry import (
    WHOLE,
    Detail,
    Geometry,
    Layout,
    Size,
    load_processor,
    require,
    whole_tiles,
)
from chiasm_core.families.pixtral import LOW_DETAIL_EDGE, check_overrides

IMAGE_TOKEN = "<|image_pad|>"
RENAMES = ((r"^vision_encoder\.", "tower."), (r"^vision_projection\.", "multi_modal_projector."))


class LightOnGeometry(Geometry):
    marker = placeholder = IMAGE_TOKEN

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        from transformers import PixtralImageProcessorPil
        from transformers.image_processing_utils import get_size_dict

        config, vision = checkpoint.config, checkpoint.config.vision_config
        require(vision, model_type="pixtral", num_channels=3)
        require(vision.rope_parameters, rope_type="axial")
        require(config, vision_feature_layer=-1, projector_hidden_act="gelu", multimodal_projector_bias=False)
        check_overrides(overrides, vision.image_size)
        self.patch, self.merge = vision.patch_size, config.spatial_merge_size
        settings = checkpoint.read("processor_config.json")
        require(settings, patch_size=self.patch, spatial_merge_size=self.merge)
        self.processor = load_processor(checkpoint, PixtralImageProcessorPil, overrides, ["size"])
        require(self.processor, do_resize=True)
        require({"do_center_crop": bool(self.processor.do_center_crop)}, do_center_crop=False)
        require(self.processor.size, height=None, width=None, shortest_edge=None)
        patch_size = get_size_dict(self.processor.patch_size)
        require({"patch_size": patch_size}, patch_size={"height": self.patch, "width": self.patch})
        self.edge = self.processor.size.longest_edge
        self.largest_tile = self.plan((self.edge, self.edge), "auto", None).tiles[0]

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        """Sides round up to whole patches. An odd row or column is attended to, but becomes no token."""
        ratio = max(1, max(size) / (min(self.edge, LOW_DETAIL_EDGE) if detail == "low" else self.edge))
        columns, rows = (max(self.merge, math.ceil(int(side / ratio) / self.patch)) for side in size)
        tile, count = (columns * self.patch, rows * self.patch), columns // self.merge * (rows // self.merge)
        return Layout((tile,), (WHOLE,), self.placeholder * count, whole_tiles(1, count))

    def accepts(self, tile: Size) -> bool:
        shortest, longest = self.merge * self.patch, self.largest_tile[0]
        return all(shortest <= side <= longest and side % self.patch == 0 for side in tile)


def stand_ins(config: Any) -> StandIns:
    vision = config.vision_config
    settings = {"size": {"longest_edge": vision.image_size}, "patch_size": vision.patch_size}
    return StandIns(IMAGE_TOKEN, {IMAGE_TOKEN: config.image_token_id}, settings, "<|im_start|>", "<|im_end|>")


FAMILY = Family(
    LightOnGeometry, tower="lighton_ocr", tower_block=gated_block, stand_ins=stand_ins, renames=RENAMES
)
