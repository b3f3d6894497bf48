"""GLM-OCR: preprocessed as Qwen is, except that its `size` counts both frames that a still image fills."""

from typing import Any

from chiasm_core.families import Family, StandIns, gated_block
from chiasm_core.families.geometry import Size
from chiasm_core.families.qwen import QwenGeometry, patch_settings


class GlmGeometry(QwenGeometry):
    marker = placeholder = "<|image|>"
    processor_class = "Glm46VImageProcessorPil"
    frames = 2

    def fit(self, size: Size, min_area: int, max_area: int) -> Size:
        from transformers.models.glm46v.image_processing_pil_glm46v import smart_resize

        frames = self.frames
        height, width = smart_resize(frames, size[1], size[0], frames, self.token_side, min_area, max_area)
        return width, height


def stand_ins(config: Any) -> StandIns:
    ids = config.image_start_token_id, config.image_token_id, config.image_end_token_id
    tokens = dict(zip(["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"], ids, strict=True))
    return StandIns("".join(tokens), tokens, patch_settings(config, 12544, 9633792))


FAMILY = Family(
    GlmGeometry,
    tower="glm_ocr",
    tower_block=gated_block,
    stand_ins=stand_ins,
    frames_in_size=GlmGeometry.frames,
)
