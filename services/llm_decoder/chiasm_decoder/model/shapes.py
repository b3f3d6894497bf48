"""A text model's sizes and named features. A feature is a field whose default turns it off."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rope:
    type: str
    theta: float
    dims: int  # how many of a head's first dimensions rotate
    config: Any  # transformers' config, from which it computes the scaled types
    layer_type: str | None
    # M-RoPE: the coordinate that each frequency turns by. 0 is time, 1 the line and 2 the column.
    axes: tuple[int, ...] = ()
    adjacent_pairs: bool = False  # dimensions 2i and 2i + 1 turn together, and not i and i + dims / 2
    # (beta, period): queries are multiplied by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None


@dataclass(frozen=True)
class KVCacheGroup:
    """What some attention layers have in common, and so share a block table and a rotation."""

    window: int | None
    rope: Rope
    always_causal: bool = False  # even within a bidirectional span


@dataclass(frozen=True)
class AttentionShape:
    group: int  # an index into `Architecture.kv_cache_groups`
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False  # q_proj gives each head a query and then a gate
    value_norm: bool = False  # which has no weight
    keys_as_values: bool = False  # there is no v_proj: values are the keys before their norm
    shared_kv: bool = (
        False  # it has only queries, and reads the cache of the last layer of its kind to have one
    )


@dataclass(frozen=True)
class DeltaNetShape:
    key_heads: int
    value_heads: int
    key_dim: int  # of one head
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class DenseShape:
    inner_width: int
    activation: str
    bias: bool = False
    stacked: bool = False  # the gate and up projections are stored as one weight


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    chosen: int  # for each token
    inner_width: int  # of one expert
    activation: str
    shared_width: int = 0  # of an expert that every token goes through


@dataclass(frozen=True)
class LayerShape:
    mixer: AttentionShape | DeltaNetShape
    feed_forward: DenseShape | ExpertsShape
    side_experts: ExpertsShape | None = None  # beside the feed-forward. Each is normed, and they are summed.

    @property
    def shares_kv(self) -> bool:
        return isinstance(self.mixer, AttentionShape) and self.mixer.shared_kv


@dataclass(frozen=True)
class PerLayerInputs:
    """Each layer ends by mixing in an embedding of its own, made from the token and the input."""

    width: int
    pad_token: int  # whose embedding a tile's rows take


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    epsilon: float
    kv_cache_groups: list[KVCacheGroup]
    layers: list[LayerShape]
    tied: bool = False
    embedding_scale: float = 1
    norm_offset: float = 0  # norms multiply by this plus their weight
    # If each branch is normed before it joins the residual: the names of the norms after the mixer, before
    # the feed-forward and after it.
    post_norms: tuple[str, str, str] | None = None
    layer_scalars: bool = False  # each layer's output is multiplied by a stored number
    per_layer_inputs: PerLayerInputs | None = None
    logit_softcap: float | None = None
    longest_span: int = 256  # of the bidirectional ones, which are never split over steps
    unused_weights: tuple[str, ...] = ()  # how their names start
    overflows_float16: bool = False
    deepstack: int = 0  # further sets of a tile's rows: set i is added after layer i
    # For one worker's part of a model:
    first_layer: int = 0
    vocab_shard: range | None = None  # those that its embedding and its head hold
    headless: bool = False  # a step gives the wanted rows' hidden states, and not logits

    @property
    def embedding_width(self) -> int:
        """The width of a tile's rows: the main ones, and each deepstack set beside them."""
        return self.width * (1 + self.deepstack)

    @property
    def mrope(self) -> bool:
        """Whether a position has three coordinates."""
        return any(kind.rope.axes for kind in self.kv_cache_groups)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetShape) for layer in self.layers)

    @property
    def last_caching_layer(self) -> int:
        """After its mixer, no token depends on what is computed for another."""
        return max(index for index, layer in enumerate(self.layers) if not layer.shares_kv)

    @property
    def attention_by_group(self) -> dict[int, AttentionShape]:
        """A pipeline stage may lack some kinds."""
        mixers = (layer.mixer for layer in self.layers)
        return {mixer.group: mixer for mixer in mixers if isinstance(mixer, AttentionShape)}
