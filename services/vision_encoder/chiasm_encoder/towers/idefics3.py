"""Idefics3 and SmolVLM: SigLIP, a pixel shuffle and a linear layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import Siglip, pixel_shuffle


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        self.siglip = Siglip(config.vision_config, weights, any_shape=True)
        self.scale = config.scale_factor
        self.project = weights.linear("connector.modality_projection.proj", bias=False)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        x, _ = self.siglip(tiles)
        return list(self.project(pixel_shuffle(x, self.siglip.side, self.scale)))
