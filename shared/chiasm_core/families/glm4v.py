"""GLM-4.6V-Flash: preprocessed as GLM-OCR is."""

from dataclasses import replace
from typing import Any

from chiasm_core.families import TowerBlock, glm_ocr
from chiasm_core.families.geometry import require
from chiasm_core.families.qwen import patch_sizes


class Glm4vGeometry(glm_ocr.GlmGeometry):
    def check_settings(self, vision: Any) -> None:
        require(vision, in_channels=3, attention_bias=False)
        require(self.processor, **patch_sizes(vision))


def tower_block(vision: Any) -> TowerBlock:
    return TowerBlock(vision.hidden_size, vision.out_hidden_size, vision.patch_size, gated=True)


FAMILY = replace(glm_ocr.FAMILY, geometry=Glm4vGeometry, tower="glm4v", tower_block=tower_block)
