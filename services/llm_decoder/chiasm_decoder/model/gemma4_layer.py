"""What Gemma 4 adds to a layer: experts beside the MLP, per-layer embeddings, and an output scalar."""

import torch
from torch import Tensor

from chiasm_core.compute.expert_weights import read_experts
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.weights import Weights
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.loading import load_float32, load_norm
from chiasm_decoder.model.shapes import Architecture, ExpertsShape, LayerShape, PerLayerInputs


class Gemma4Layer(Layer):
    def __init__(self, shape: Architecture, own: LayerShape, weights: Weights, name: str) -> None:
        super().__init__(shape, own, weights, name)
        self.side_experts = own.side_experts and SideExperts(shape, own.side_experts, weights, name)
        inputs, activation = shape.per_layer_inputs, own.feed_forward.activation
        self.per_layer_gate = inputs and PerLayerGate(shape, inputs.width, activation, weights, name)
        self.scalar = float(weights.raw(f"{name}.layer_scalar", (1,))) if shape.layer_scalars else 1

    def add_feed_forward(
        self,
        x: Tensor,
        normed: Tensor,
        context: ForwardContext,
        next_norm: Tensor,
        layer_input: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Here `layer_input` is this layer's part of the per-layer embeddings."""
        ops, branch = context.ops, context.reduced(self.feed_forward(normed, context))
        if experts := self.side_experts:
            routed = context.reduced(experts(x, context))
            branch = ops.norm(branch, experts.after_mlp) + ops.norm(routed, experts.after_experts)
        x, normed = ops.add_norm(x, branch, self.after_feed_forward, next_norm)
        if (gate := self.per_layer_gate) and layer_input is not None:
            x, normed = ops.add_norm(x, gate(x, layer_input, context.adapter_ids), gate.after, next_norm)
        if self.scalar != 1:
            x = x * self.scalar
            normed = ops.norm(x, next_norm)
        return x, normed


class SideExperts:
    """Experts that run beside the dense MLP. They and their router each norm the residual themselves."""

    def __init__(self, shape: Architecture, own: ExpertsShape, weights: Weights, name: str) -> None:
        self.before_router = load_float32(weights, f"{name}.router.scale", shape.width) * shape.width**-0.5
        self.router = weights.linear(f"{name}.router.proj", bias=False, shape=(own.count, shape.width))
        norms = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        self.before_experts, self.after_mlp, self.after_experts = (
            load_norm(shape, weights, f"{name}.{norm}", shape.width) for norm in norms
        )
        scales = load_float32(weights, f"{name}.router.per_expert_scale", own.count)
        experts = read_experts(weights, f"{name}.experts", own.count, shape.width, own.inner_width)
        self.routed = routed_experts(weights.backend, experts, own.count, own.chosen, own.activation, scales)

    def __call__(self, residual: Tensor, context: ForwardContext) -> Tensor:
        logits = self.router(context.ops.norm(residual, self.before_router), context.adapter_ids)
        return self.routed(context.ops.norm(residual, self.before_experts), logits, context.backend)


class PerLayerEmbedding:
    """A narrow extra input for each layer: a lookup by token id plus a projection of the input embedding."""

    def __init__(self, shape: Architecture, own: PerLayerInputs, weights: Weights) -> None:
        self.own = own
        backend, outputs = weights.backend, len(shape.layers) * own.width
        table = weights.raw("text.embed_tokens_per_layer.weight", (shape.vocabulary, outputs))
        # The table is half of a small model, so with the CPU kernels it is not converted to float32.
        self.table = table.clone() if backend.kernels else backend.to_device(table)
        name = "text.per_layer_model_projection"
        self.projection = weights.linear(name, bias=False, shape=(outputs, shape.width))
        self.norm = load_norm(shape, weights, "text.per_layer_projection_norm", own.width)

    def __call__(self, tokens: Tensor, x: Tensor, context: ForwardContext) -> list[Tensor]:
        """Each layer's [tokens, width] input, from token ids (negative at images) and their embeddings."""
        width = self.own.width
        looked_up = self.table[torch.where(tokens < 0, self.own.pad_token, tokens)].to(x.dtype) * width**0.5
        projected = self.projection(x, context.adapter_ids) * x.shape[1] ** -0.5
        normed = context.ops.norm(projected.view(-1, width), self.norm)
        both: Tensor = (normed + looked_up.view(-1, width)) * 2**-0.5
        return list(both.view(len(x), -1, width).unbind(1))


class PerLayerGate:
    """A layer's third residual branch: its per-layer input, gated by the hidden state."""

    def __init__(self, shape: Architecture, width: int, activation: str, weights: Weights, name: str) -> None:
        gate = f"{name}.per_layer_input_gate"
        self.gate = weights.linear(gate, activation=activation, bias=False, shape=(width, shape.width))
        self.out = weights.linear(f"{name}.per_layer_projection", bias=False, shape=(shape.width, width))
        self.after = load_norm(shape, weights, f"{name}.post_per_layer_input_norm", shape.width)

    def __call__(self, x: Tensor, layer_input: Tensor, adapter_ids: Tensor | None) -> Tensor:
        return self.out(self.gate(x, adapter_ids) * layer_input, adapter_ids)
