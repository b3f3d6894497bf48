"""Per-layer embeddings: a narrow input of its own for each layer, which the layer's output gates."""

import torch
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_decoder.model.parts import checked, load_norm
from chiasm_decoder.model.shapes import Architecture, PerLayerInputs
from chiasm_decoder.model.step import Step


class PerLayerEmbedding:
    def __init__(self, shape: Architecture, own: PerLayerInputs, weights: Weights) -> None:
        self.own = own
        backend, outputs = weights.backend, len(shape.layers) * own.width
        table = weights.raw("text.embed_tokens_per_layer.weight", (shape.vocabulary, outputs))
        # It is half of a small model, so beside the CPU kernels it stays as narrow as it is stored.
        self.table = table.clone() if backend.kernels else backend.to_device(table)
        name = "text.per_layer_model_projection"
        self.projection = checked(weights.linear(name, bias=False), name, shape.width, outputs)
        self.norm = load_norm(shape, weights, "text.per_layer_projection_norm", own.width)

    def __call__(self, tokens: Tensor, x: Tensor, step: Step) -> Tensor:
        """[tokens, layers, width], from the tokens (negative at a tile's rows) and their embeddings."""
        width = self.own.width
        looked_up = self.table[torch.where(tokens < 0, self.own.pad_token, tokens)].to(x.dtype) * width**0.5
        projected = self.projection(x) * x.shape[1] ** -0.5
        normed = step.ops.norm(projected.view(-1, width), self.norm)
        both: Tensor = (normed + looked_up.view(-1, width)) * 2**-0.5
        return both.view(len(x), -1, width)


class PerLayerGate:
    """One layer's third branch."""

    def __init__(self, shape: Architecture, width: int, activation: str, weights: Weights, name: str) -> None:
        gate = weights.linear(f"{name}.per_layer_input_gate", activation=activation, bias=False)
        self.gate = checked(gate, f"{name}.per_layer_input_gate", shape.width, width)
        out = weights.linear(f"{name}.per_layer_projection", bias=False)
        self.out = checked(out, f"{name}.per_layer_projection", width, shape.width)
        self.after = load_norm(shape, weights, f"{name}.post_per_layer_input_norm", shape.width)

    def __call__(self, x: Tensor, layer_input: Tensor) -> Tensor:
        return self.out(self.gate(x) * layer_input)
