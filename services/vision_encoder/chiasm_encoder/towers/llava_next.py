"""LLaVA-NeXT: hidden states of CLIP or SigLIP through an MLP. Each tile ends with the newline embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers import llava


class Tower(llava.Tower):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self.newline = weights.tensor("image_newline", (config.text_config.hidden_size,))

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([tile, self.newline[None]]) for tile in super().__call__(tiles)]
