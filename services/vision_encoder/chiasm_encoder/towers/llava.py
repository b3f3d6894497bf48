"""LLaVA 1.5: hidden states of CLIP through an MLP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_encoder.towers.vit import Features, Projector


class Tower:
    fixed_shape = True

    def __init__(self, config: Any, weights: Weights) -> None:
        wanted, states = config.vision_feature_layer, config.vision_config.num_hidden_layers + 1
        layers = [wanted] if isinstance(wanted, int) else wanted
        if not layers or not all(-states <= layer < states for layer in layers):
            raise SetupError(f"vision_feature_layer is {wanted}, but the tower has {states - 1} layers.")
        self.features = Features(config.vision_config, weights, [layer % states for layer in layers])
        self.project = Projector(config, weights, config.vision_config.hidden_size * len(layers))

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        return list(self.project(self.features(tiles)))
