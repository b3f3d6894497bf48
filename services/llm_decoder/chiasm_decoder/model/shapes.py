"""A text model's sizes and optional features, without torch. Each feature is off by default."""

from dataclasses import dataclass
from typing import Any

from chiasm_core.compute.delta_net_layout import DeltaNetShape as DeltaNetShape


@dataclass(frozen=True)
class Rope:
    type: str
    theta: float
    dims: int  # how many of a head's first dimensions rotate
    config: Any  # transformers' config, from which it computes the scaled types
    layer_type: str | None
    # M-RoPE: the position coordinate that each frequency uses. 0 is time, 1 height and 2 width.
    axes: tuple[int, ...] = ()
    adjacent_pairs: bool = False  # dimensions 2i and 2i + 1 rotate together, instead of i and i + dims / 2
    # (beta, period): queries are multiplied by 1 + beta * log(1 + position // period).
    query_growth: tuple[float, int] | None = None


@dataclass(frozen=True)
class KVCacheGroup:
    """Attention layers with the same window and RoPE, which share a block table."""

    window: int | None
    rope: Rope
    always_causal: bool = False  # even within a bidirectional span


@dataclass(frozen=True)
class IndexerShape:
    """The indexer of sparse attention, which scores groups of consecutive keys and keeps the best."""

    heads: int
    head_dim: int
    rotary_dims: int
    group_size: int  # tokens
    top_groups: int  # for each query, which also sees the unfinished group that it is in

    @property
    def cache_width(self) -> int:
        """A token's cached values: its index key, and the cosines and sines of its position."""
        return self.head_dim + self.rotary_dims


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
    value_norm: bool = False  # values pass an RMSNorm without a weight
    keys_as_values: bool = False  # there is no v_proj: values are the keys before their norm
    shared_kv: bool = False  # it computes only queries, and reads the cache of an earlier layer of its group
    indexer: IndexerShape | None = None

    @property
    def cache_width(self) -> int:
        """How many values one token has in the layer's cache."""
        return 2 * self.kv_heads * self.head_dim + (self.indexer.cache_width if self.indexer else 0)


@dataclass(frozen=True)
class DenseShape:
    inner_width: int
    activation: str
    bias: bool = False
    stacked: bool = False  # the gate and up projections are stored as one weight


@dataclass(frozen=True)
class ExpertsShape:
    count: int
    chosen: int  # the top k: experts per token
    inner_width: int  # of one expert
    activation: str
    shared_width: int = 0  # of an expert that every token goes through
    gates_shared: bool = True  # that expert's output passes a sigmoid gate
    renormalise: bool = True  # the chosen experts' routing weights are scaled to add up to 1


@dataclass(frozen=True)
class LayerShape:
    mixer: AttentionShape | DeltaNetShape
    feed_forward: DenseShape | ExpertsShape
    side_experts: ExpertsShape | None = None  # experts whose output is added to the feed-forward's

    @property
    def shares_kv(self) -> bool:
        return isinstance(self.mixer, AttentionShape) and self.mixer.shared_kv


@dataclass(frozen=True)
class PerLayerInputs:
    """Gemma 4's per-layer embeddings: each layer gets a narrow input of its own."""

    width: int
    pad_token: int  # the token id that image tokens are looked up by


@dataclass(frozen=True)
class ResidualStreams:
    """Qwen4's hyper-connections: several residual streams, which branches read and write through gates."""

    count: int
    rank: int  # of the gate that a branch reads through


@dataclass(frozen=True)
class NgramShape:
    """Qwen4's hashed n-gram embeddings, which some layers add to the residual streams."""

    layers: tuple[int, ...]
    longest: int  # n-grams of 2 to this many tokens are looked up. It is also the convolution's dilation.
    heads: int  # hash functions for each length of n-gram
    width: int  # of all of a token's embeddings together
    conv_width: int
    eos_token: int  # no n-gram reaches back past it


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
    residual_streams: ResidualStreams | None = None
    ngrams: NgramShape | None = None
    logit_softcap: float | None = None
    longest_span: int = 256  # in tokens, of the bidirectional spans, which cannot be chunked
    unused_weights: tuple[str, ...] = ()  # prefixes of weight names to skip
    overflows_float16: bool = False
    deepstack: int = 0  # extra sets of image embeddings: set i is added after layer i
    # These describe one worker's part under tensor or pipeline parallelism.
    first_layer: int = 0
    vocab_shard: range | None = None  # the token ids that its embedding and LM head hold
    last_stage: bool = True  # of the pipeline, which applies the final norm

    @property
    def embedding_width(self) -> int:
        """The width of an image token's embedding, with its deepstack sets."""
        return self.width * (1 + self.deepstack)

    @property
    def mrope(self) -> bool:
        """Whether a position has three coordinates."""
        return any(group.rope.axes for group in self.kv_cache_groups)

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetShape) for layer in self.layers)

    @property
    def delta_net(self) -> DeltaNetShape | None:
        """The shape of the recurrent layers, which are all alike."""
        return next((layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNetShape)), None)

    @property
    def indexer(self) -> IndexerShape | None:
        """The shape of the attention layers' indexers, which are all alike."""
        return next((own.indexer for own in self.attention_by_group.values()), None)

    @property
    def last_caching_layer(self) -> int:
        """The last layer that writes to a cache. Past its mixer, tokens no longer affect each other."""
        return max((index for index, layer in enumerate(self.layers) if not layer.shares_kv), default=0)

    @property
    def attention_by_group(self) -> dict[int, AttentionShape]:
        """The attention shape of each KV cache group. A pipeline stage may lack some groups."""
        mixers = (layer.mixer for layer in self.layers)
        return {mixer.group: mixer for mixer in mixers if isinstance(mixer, AttentionShape)}
