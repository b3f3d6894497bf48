"""InternVL's original releases: the model of the `-hf` ones, with other weight names and image settings."""

from dataclasses import replace
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import StandIns, internvl
from chiasm_core.families.geometry import Detail, Layout, Size

MARKER = "<image>"
# The model was trained with a newline after each image, which a template for plain strings does not write.
NEWLINE_AFTER_IMAGE = (rf"(?<={internvl.IMAGE_TOKEN}</img>)(?!\n)", "\n")
RENAMES = (
    (r"^tower\.embeddings\.class_embedding$", "tower.embeddings.cls_token"),
    (r"^tower\.embeddings\.position_embedding$", "tower.embeddings.position_embeddings"),
    (r"^tower\.embeddings\.patch_embedding\b", "tower.embeddings.patch_embeddings.projection"),
    (r"^tower\.encoder\.layers\.", "tower.encoder.layer."),
    (r"^(tower\..*)\.attn\.proj\b", r"\1.attention.projection_layer"),
    (r"^(tower\..*)\.attn\.", r"\1.attention."),
    (r"^(tower\..*)\.ls([12])$", r"\1.lambda_\2"),
    (r"^(tower\..*)\.norm1\b", r"\1.layernorm_before"),
    (r"^(tower\..*)\.norm2\b", r"\1.layernorm_after"),
    (r"^mlp1\.0\b", "multi_modal_projector.layer_norm"),
    (r"^mlp1\.1\b", "multi_modal_projector.linear_1"),
    (r"^mlp1\.3\b", "multi_modal_projector.linear_2"),
)


class InternVlChatGeometry(internvl.InternVlGeometry):
    marker = MARKER

    def image_settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The tiling is in config.json. preprocessor_config.json has a centre crop that nothing applies."""
        config = (checkpoint.base or checkpoint).read("config.json")
        splits = config.get("dynamic_image_size", False)
        return internvl.stand_ins(checkpoint.config).image_settings | {
            "min_patches": config.get("min_dynamic_patch", 1) if splits else 1,
            "max_patches": config.get("max_dynamic_patch", 6) if splits else 1,
        }

    def plan(self, size: Size, detail: Detail, max_tiles: int | None) -> Layout:
        return replace(super().plan(size, detail, max_tiles), seams=(NEWLINE_AFTER_IMAGE,))


def stand_ins(config: Any) -> StandIns:
    return replace(internvl.stand_ins(config), image_prompt=f"{MARKER}\n")


FAMILY = replace(internvl.FAMILY, geometry=InternVlChatGeometry, stand_ins=stand_ins, renames=RENAMES)
