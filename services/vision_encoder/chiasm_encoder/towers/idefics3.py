"""Idefics3 and SmolVLM: SigLIP, a pixel shuffle and a linear layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import Siglip


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        self.siglip = Siglip(config.vision_config, weights, any_shape=True)
        self.scale = config.scale_factor
        self.project = weights.linear("connector.modality_projection.proj", bias=False)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        x, _ = self.siglip(tiles)
        side = self.siglip.side // self.scale
        squares = x.view(len(tiles), side, self.scale, side, -1).transpose(2, 3)  # each becomes one row
        return list(self.project(squares.reshape(len(tiles), side * side, -1)))
