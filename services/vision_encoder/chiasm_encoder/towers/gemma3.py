"""Gemma 3: SigLIP, an average pool, a norm and a linear layer."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import RmsNorm, Siglip


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        self.siglip = Siglip(vision, weights, any_shape=False)
        self.side = math.isqrt(config.mm_tokens_per_image)
        projector = "multi_modal_projector"
        self.norm = RmsNorm(weights, f"{projector}.mm_soft_emb_norm", vision.layer_norm_eps, offset=1)
        shape = vision.hidden_size, config.text_config.hidden_size  # stored transposed
        matrix = weights.raw(f"{projector}.mm_input_projection_weight", shape)
        self.project = Linear(weights.backend, matrix.T.contiguous())

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        x, _ = self.siglip(tiles)
        pool = self.siglip.side // self.side
        pooled = x.view(len(tiles), self.side, pool, self.side, pool, -1).mean((2, 4))
        return list(self.project(self.norm(pooled.flatten(1, 2))))
