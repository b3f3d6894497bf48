"""LightOnOCR: Mistral 3's tower, whose projector has fixed settings that the config need not name."""

from types import SimpleNamespace
from typing import Any

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers import pixtral

AS_MISTRAL3 = {"model_type": "mistral3", "projector_hidden_act": "gelu", "multimodal_projector_bias": False}


class Tower(pixtral.Tower):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(SimpleNamespace(**vars(config) | AS_MISTRAL3), weights)
