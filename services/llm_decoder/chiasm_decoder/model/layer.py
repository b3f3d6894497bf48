"""A decoder layer: a token mixer (attention or a delta-net), a feed-forward, and their norms."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model import shapes
from chiasm_decoder.model.attention import Attention
from chiasm_decoder.model.context import ForwardContext, OutputTokens
from chiasm_decoder.model.delta_net import DeltaNet
from chiasm_decoder.model.feed_forward import Dense, Experts
from chiasm_decoder.model.loading import load_norm
from chiasm_decoder.model.operations import Cache


class Mixer(Protocol):
    out: Linear  # the output projection. `Layer` applies it, since the last layer needs it for few tokens.

    def new_cache(self, capacity: Capacity) -> Cache:
        """This layer's uninitialised KV cache or pool of recurrent states, for all sequences."""

    def __call__(self, x: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        """[tokens, width] → [tokens, out.inputs]. Writes to the cache."""


FeedForward = Callable[[Tensor, ForwardContext], Tensor]

# The class that computes each shape, and for a mixer the name of its weights within the layer.
MIXERS: dict[type, tuple[Callable[..., Mixer], str]] = {
    shapes.AttentionShape: (Attention, "self_attn"),
    shapes.DeltaNetShape: (DeltaNet, "linear_attn"),
}
FEED_FORWARDS: dict[type, Callable[..., FeedForward]] = {
    shapes.DenseShape: Dense,
    shapes.ExpertsShape: Experts,
}


class Layer:
    def __init__(
        self, shape: shapes.Architecture, own: shapes.LayerShape, weights: Weights, name: str
    ) -> None:
        new_mixer, mixer_name = MIXERS[type(own.mixer)]
        new_feed_forward = FEED_FORWARDS[type(own.feed_forward)]
        self.mixer = new_mixer(shape, own.mixer, weights, f"{name}.{mixer_name}")
        self.feed_forward = new_feed_forward(shape, own.feed_forward, weights, f"{name}.mlp")
        self.load_connections(shape, weights, name)

    def load_connections(self, shape: shapes.Architecture, weights: Weights, name: str) -> None:
        """Loads the norms through which the mixer and the feed-forward connect to the residual stream."""

        def norm(part: str) -> Tensor:
            return load_norm(shape, weights, f"{name}.{part}", shape.width)

        self.before_mixer = norm("input_layernorm")
        self.after_mixer: Tensor | None = None
        self.after_feed_forward: Tensor | None = None
        if shape.post_norms:
            self.after_mixer, self.before_feed_forward, self.after_feed_forward = map(norm, shape.post_norms)
        else:
            self.before_feed_forward = norm("post_attention_layernorm")

    def forward(
        self,
        x: Tensor,
        normed: Tensor,
        cache: Cache,
        context: ForwardContext,
        next_norm: Tensor,
        layer_input: Tensor | None,
        outputs: OutputTokens | None,
    ) -> tuple[Tensor, Tensor]:
        """Takes the residual stream `x` and its norm. Returns the new stream, and that under `next_norm`.

        Each residual add is fused with the norm after it, so a layer applies the next layer's input norm.
        With `outputs`, all tokens are written to the cache, and only those go on.
        """
        mixed = self.mixer(normed, cache, context)
        if outputs:
            x, mixed, context = x[outputs.indices], mixed[outputs.indices], outputs.context
            if not len(x):
                return x, x
        branch = context.reduced(self.mixer.out(mixed, context.adapter_ids))
        x, normed = context.ops.add_norm(x, branch, self.after_mixer, self.before_feed_forward)
        return self.add_feed_forward(x, normed, context, next_norm, layer_input)

    def add_feed_forward(
        self,
        x: Tensor,
        normed: Tensor,
        context: ForwardContext,
        next_norm: Tensor,
        layer_input: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The second half of `forward`. Here `layer_input` is deepstack embeddings, which join the stream."""
        branch = context.reduced(self.feed_forward(normed, context))
        x = x if layer_input is None else x + layer_input
        return context.ops.add_norm(x, branch, self.after_feed_forward, next_norm)
