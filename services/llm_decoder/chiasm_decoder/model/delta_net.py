"""The gated delta-net mixer, which keeps a recurrent state of fixed size instead of a KV cache."""

from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net import delta_net, new_states
from chiasm_core.compute.delta_net_layout import DeltaNetWeights, States
from chiasm_core.compute.metadata import StateMetadata
from chiasm_core.compute.weights import Weights
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.loading import check_shape, load_float32
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.shapes import Architecture, DeltaNetShape


class DeltaNet:
    def __init__(self, shape: Architecture, own: DeltaNetShape, weights: Weights, name: str) -> None:
        self.backend = weights.backend
        self.own = own
        # Two matmuls, not one, because quantised checkpoints leave b and a unquantised.
        qkvz = weights.linear(f"{name}.in_proj_qkv", f"{name}.in_proj_z", bias=False)
        self.qkvz = check_shape(qkvz, name, shape.width, own.projected_width)
        gates = weights.linear(f"{name}.in_proj_b", f"{name}.in_proj_a", bias=False)
        self.gates = check_shape(gates, name, shape.width, 2 * own.value_heads)
        out = weights.linear(f"{name}.out_proj", bias=False)
        self.out = check_shape(out, name, own.value_width, shape.width)
        conv = load_float32(weights, f"{name}.conv1d.weight", own.channels, 1, own.conv_width)
        self.weights = DeltaNetWeights(
            conv=conv[:, 0].T.contiguous(),
            rates=load_float32(weights, f"{name}.A_log", own.value_heads).exp(),
            dt_bias=load_float32(weights, f"{name}.dt_bias", own.value_heads),
            norm=load_float32(weights, f"{name}.norm.weight", own.value_dim),  # without norm_offset
            epsilon=shape.epsilon,
        )

    def new_cache(self, capacity: Capacity) -> Cache:
        return new_states(self.backend, self.own, capacity.state_slots)

    def __call__(self, x: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        assert context.states is not None
        inputs = self.qkvz(x, context.adapter_ids), self.gates(x, context.adapter_ids)
        if context.saved_inputs:
            for buffer, projected in zip(context.saved_inputs[self], inputs, strict=True):
                buffer[: len(projected)] = projected[: len(buffer)]
        return self.mix(context.backend, *inputs, cache, context.states)

    def mix(
        self, backend: Backend, projected: Tensor, gates: Tensor, cache: Cache, states: StateMetadata
    ) -> Tensor:
        """All but the projections: the convolution, the delta rule and the gated norm."""
        return delta_net(backend, self.own, self.weights, projected, gates, States(*cache), states)
