"""LLaVA-NeXT: inner states of CLIP or SigLIP through an MLP. The newline is each tile's last row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_encoder.towers.vit import Features


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        wanted, states = config.vision_feature_layer, config.vision_config.num_hidden_layers + 1
        layers = [wanted] if isinstance(wanted, int) else wanted
        if not layers or not all(-states <= layer < states for layer in layers):
            raise SetupError(f"vision_feature_layer is {wanted}, but the tower has {states - 1} layers.")
        self.features = Features(config.vision_config, weights, [layer % states for layer in layers])
        bias, activation = config.multimodal_projector_bias, config.projector_hidden_act
        self.up = weights.linear("multi_modal_projector.linear_1", activation=activation, bias=bias)
        self.down = weights.linear("multi_modal_projector.linear_2", bias=bias)
        self.newline = weights.tensor("image_newline", (config.text_config.hidden_size,))

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([rows, self.newline[None]]) for rows in self.down(self.up(self.features(tiles)))]
