"""A layer's feed-forward: a dense gated MLP, or a mixture of experts."""

from torch import Tensor

from chiasm_core.compute.expert_weights import read_experts
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.loading import check_shape
from chiasm_decoder.model.shapes import Architecture, DenseShape, ExpertsShape


class Dense:
    def __init__(self, shape: Architecture, own: DenseShape, weights: Weights, name: str) -> None:
        names = [f"{name}.gate_up_proj"] if own.stacked else [f"{name}.gate_proj", f"{name}.up_proj"]
        gate_up = weights.linear(*names, activation=own.activation, gated=True, bias=own.bias)
        self.gate_up = check_shape(gate_up, name, shape.width, own.inner_width)
        down = weights.linear(f"{name}.down_proj", bias=own.bias)
        self.down = check_shape(down, name, own.inner_width, shape.width)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.down(context.ops.gated_matmul(self.gate_up, x, context.adapter_ids), context.adapter_ids)


class Experts:
    """Routed experts, plus an optional shared expert that every token passes."""

    def __init__(self, shape: Architecture, own: ExpertsShape, weights: Weights, name: str) -> None:
        self.router = weights.linear(f"{name}.gate", bias=False, shape=(own.count, shape.width))
        experts = read_experts(weights, f"{name}.experts", own.count, shape.width, own.inner_width)
        self.routed = routed_experts(
            weights.backend, experts, own.count, own.chosen, own.activation, renormalise=own.renormalise
        )
        self.shared: Dense | None = None
        self.shared_gate: Linear | None = None
        if own.shared_width:
            dense, name = DenseShape(own.shared_width, own.activation), f"{name}.shared_expert"
            self.shared = Dense(shape, dense, weights, name)
            if own.gates_shared:
                self.shared_gate = weights.linear(f"{name}_gate", bias=False, shape=(1, shape.width))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = self.routed(x, self.router(x, context.adapter_ids), context.backend)
        if self.shared:
            shared = self.shared(x, context)
            if self.shared_gate:
                gate = self.shared_gate(x, context.adapter_ids)
                shared = context.ops.sigmoid_gate(shared[:, None], gate[:, None]).view_as(y)
            y += shared
        return y
