"""PaddleOCR-VL: preprocessed as Qwen is, except that a side shorter than one token is first enlarged."""

from typing import Any

from chiasm_core.families import Family, StandIns
from chiasm_core.families.geometry import Size, require
from chiasm_core.families.qwen import QwenGeometry

IMAGE_TOKEN = "<|IMAGE_PLACEHOLDER|>"
RENAMES = ((r"^tower\.vision_model\.", "tower."), (r"^mlp_AR\.", "projector."))


def patch_sizes(vision: Any) -> dict[str, int]:
    """The tower takes single frames, although the published config gives it a temporal_patch_size of 2."""
    return {
        "patch_size": vision.patch_size,
        "temporal_patch_size": 1,
        "merge_size": vision.spatial_merge_size,
    }


class PaddleGeometry(QwenGeometry):
    marker = placeholder = IMAGE_TOKEN
    processor_class = "PaddleOCRVLImageProcessorPil"

    def check_settings(self, vision: Any) -> None:
        require(vision, num_channels=3)
        require(self.processor, **patch_sizes(vision))

    def fit(self, size: Size, min_area: int, max_area: int) -> Size:
        from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

        height, width = smart_resize(size[1], size[0], self.token_side, min_area, max_area)
        return width, height


def stand_ins(config: Any) -> StandIns:
    ids = config.vision_start_token_id, config.image_token_id, config.vision_end_token_id
    tokens = dict(zip(["<|IMAGE_START|>", IMAGE_TOKEN, "<|IMAGE_END|>"], ids, strict=True))
    settings = {
        "min_pixels": 112_896,
        "max_pixels": 1_003_520,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return StandIns("".join(tokens), tokens, settings | patch_sizes(config.vision_config))


FAMILY = Family(PaddleGeometry, tower="paddleocr_vl", stand_ins=stand_ins, renames=RENAMES, frames_in_size=1)
