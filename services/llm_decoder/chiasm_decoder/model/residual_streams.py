"""Qwen4's gated residual streams (hyper-connections), which take the place of a layer's norms and adds.

The streams are one [tokens, count, width] tensor. A branch reads the mean of the normed streams through a
low-rank gate, and its output is added to each stream through another gate.
"""

from functools import reduce

import torch
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_decoder.model.context import ForwardContext, OutputTokens
from chiasm_decoder.model.layer import Layer
from chiasm_decoder.model.loading import load_norm
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.shapes import Architecture


class StreamNorm:
    """RMSNorm of each stream on its own, with a weight of its own."""

    def __init__(self, shape: Architecture, weights: Weights, name: str) -> None:
        assert shape.residual_streams
        count = shape.residual_streams.count
        self.weight = load_norm(shape, weights, name, count * shape.width).view(count, shape.width)
        self.ones = torch.ones_like(self.weight[0])

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        return context.ops.norm(streams.flatten(0, 1), self.ones).view_as(streams).mul_(self.weight)


class StreamReader:
    """Mixes the streams into one hidden state. The model's last reader does the job of a final norm."""

    def __init__(self, shape: Architecture, weights: Weights, name: str) -> None:
        assert shape.residual_streams
        self.count, rank = shape.residual_streams.count, shape.residual_streams.rank
        width = self.count * shape.width
        self.norm = StreamNorm(shape, weights, f"{name}.hc_norm")
        self.down = weights.linear(f"{name}.input_mix_weight_down", bias=False, shape=(rank, width))
        self.up = weights.linear(f"{name}.input_mix_weight_up", bias=False, shape=(width, rank))

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        return self.mix(self.norm(streams, context), context)

    def mix(self, normed: Tensor, context: ForwardContext) -> Tensor:
        hidden = self.down(normed.flatten(1), context.adapter_ids)[:, None] / self.count
        gates = self.up(context.ops.sigmoid_gate(hidden, hidden)[:, 0], context.adapter_ids)  # after a SiLU
        gated = context.ops.sigmoid_gate(normed, gates.view_as(normed))
        return reduce(torch.add, gated.unbind(1)) / self.count


class HyperConnection(StreamReader):
    """Connects one branch, a mixer or a feed-forward, to the streams."""

    def __init__(self, shape: Architecture, weights: Weights, name: str) -> None:
        super().__init__(shape, weights, name)
        sizes = self.count, self.count * shape.width
        self.write_gates = weights.linear(f"{name}.block_inject_weight", bias=False, shape=sizes)

    def read(self, streams: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The branch's input, and the [tokens, count] logits of the gates that `write` takes."""
        normed = self.norm(streams, context)
        gates = self.write_gates(normed.flatten(1), context.adapter_ids) / self.count
        return self.mix(normed, context), gates

    def write(self, streams: Tensor, branch: Tensor, gates: Tensor, context: ForwardContext) -> Tensor:
        return streams.add(spread(context.reduced(branch), gates, context), alpha=2)


def spread(x: Tensor, gates: Tensor, context: ForwardContext) -> Tensor:
    """[tokens, width] times the sigmoid of each of [tokens, count] gates → [tokens, count, width]."""
    return context.ops.sigmoid_gate(x[:, None].repeat(1, gates.shape[1], 1), gates[..., None])


class StreamsLayer(Layer):
    def load_connections(self, shape: Architecture, weights: Weights, name: str) -> None:
        self.to_mixer = HyperConnection(shape, weights, f"{name}.attn_hyper_connection")
        self.to_feed_forward = HyperConnection(shape, weights, f"{name}.mlp_hyper_connection")

    def forward_streams(
        self, streams: Tensor, cache: Cache, context: ForwardContext, outputs: OutputTokens | None
    ) -> Tensor:
        """With `outputs`, all tokens are written to the cache, and only those go on."""
        x, gates = self.to_mixer.read(streams, context)
        mixed = self.mixer(x, cache, context)
        if outputs:
            streams, mixed, gates = (each[outputs.indices] for each in (streams, mixed, gates))
            context = outputs.context
            if not len(streams):
                return streams
        streams = self.to_mixer.write(streams, self.mixer.out(mixed, context.adapter_ids), gates, context)
        x, gates = self.to_feed_forward.read(streams, context)
        return self.to_feed_forward.write(streams, self.feed_forward(x, context), gates, context)
