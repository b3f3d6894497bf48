"""Loads a text model's small weights, and checks its linear layers against the config."""

import torch
from torch import Tensor

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_decoder.model.shapes import Architecture


def load_float32(weights: Weights, name: str, *shape: int) -> Tensor:
    """This worker's shard of a weight, in float32. `shape` is that of the shard."""
    shard = weights.shard(name)
    whole = weights.raw(name, (shape[0] * shard.parts, *shape[1:]))
    return shard.of(whole, 0).to(weights.backend.device, torch.float32, copy=True)


def load_norm(shape: Architecture, weights: Weights, name: str, width: int) -> Tensor:
    return load_float32(weights, f"{name}.weight", width) + shape.norm_offset


def check_shape(layer: Linear, name: str, inputs: int, outputs: int) -> Linear:
    if (layer.inputs, layer.outputs) != (inputs, outputs):
        raise SetupError(
            f"The weights of {name} map {layer.inputs} to {layer.outputs} values, "
            f"but the config implies {inputs} to {outputs}."
        )
    return layer
