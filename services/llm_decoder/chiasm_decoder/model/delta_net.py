"""The gated delta-net mixer, which keeps a state of fixed size in place of keys and values."""

from dataclasses import asdict

import torch
from torch import Tensor

from chiasm_core.compute.delta_net import DeltaNetSizes, DeltaNetWeights, States, delta_net, new_states
from chiasm_core.compute.weights import Weights
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.parts import checked
from chiasm_decoder.model.shapes import Architecture, DeltaNetShape
from chiasm_decoder.model.step import Step


def load_shard(weights: Weights, name: str, shape: tuple[int, ...]) -> Tensor:
    """This worker's rows of a weight, which have `shape`, in float32."""
    shard = weights.shard(name)
    whole = weights.raw(name, (shape[0] * shard.parts, *shape[1:]))
    return shard.of(whole, 0).to(weights.backend.device, torch.float32, copy=True)


class DeltaNet:
    def __init__(self, shape: Architecture, own: DeltaNetShape, weights: Weights, name: str) -> None:
        self.backend = weights.backend
        self.sizes = sizes = DeltaNetSizes(**asdict(own))
        # Two products and not one: quantised releases leave b and a as they are.
        qkvz = weights.linear(f"{name}.in_proj_qkv", f"{name}.in_proj_z", bias=False)
        self.qkvz = checked(qkvz, name, shape.width, sizes.projected_width)
        gates = weights.linear(f"{name}.in_proj_b", f"{name}.in_proj_a", bias=False)
        self.gates = checked(gates, name, shape.width, 2 * own.value_heads)
        out = weights.linear(f"{name}.out_proj", bias=False)
        self.out = checked(out, name, sizes.value_width, shape.width)
        conv = load_shard(weights, f"{name}.conv1d.weight", (sizes.channels, 1, own.conv_width))
        self.weights = DeltaNetWeights(
            conv=conv[:, 0].T.contiguous(),
            rates=load_shard(weights, f"{name}.A_log", (own.value_heads,)).exp(),
            dt_bias=load_shard(weights, f"{name}.dt_bias", (own.value_heads,)),
            norm=load_shard(weights, f"{name}.norm.weight", (own.value_dim,)),  # with no offset
            epsilon=shape.epsilon,
        )

    def new_cache(self, capacity: Capacity) -> Cache:
        return new_states(self.backend, self.sizes, capacity.state_slots)

    def __call__(self, x: Tensor, cache: Cache, step: Step) -> Tensor:
        assert step.states is not None
        inputs = self.qkvz(x), self.gates(x)
        return delta_net(step.backend, self.sizes, self.weights, *inputs, States(*cache), step.states)
