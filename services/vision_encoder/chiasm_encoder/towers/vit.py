"""Building blocks of vision transformers. A batch's tiles are concatenated as [tokens, width], unpadded."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.cpu.rowwise import layer_norm
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import grids_of, lengths_of


def patches(tiles: Sequence[Tensor], side: int) -> Tensor:
    """Splits [3, height, width] tiles into [patches, 3 * side * side], row-major. A ragged edge is lost."""
    grids = (tile.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4) for tile in tiles)
    return torch.cat([grid.flatten(0, 1) for grid in grids]).flatten(1)


def pixel_shuffle(x: Tensor, side: int, scale: int) -> Tensor:
    """Concatenates each scale x scale square of side x side grids. Returns [tiles, squares, features]."""
    squares = x.reshape(-1, side // scale, scale, side // scale, scale * x.shape[-1]).transpose(2, 3)
    return squares.reshape(len(squares), (side // scale) ** 2, -1)


def gated_mlp(
    weights: Weights, name: str, activation: str, bias: bool = False, shape: tuple[int, int] | None = None
) -> tuple[Linear, Linear]:
    """A gated MLP's fused gate and up projection, and its down projection. `shape` is the up weight's."""
    halves = f"{name}.gate_proj", f"{name}.up_proj"
    gate_up = weights.linear(*halves, activation=activation, gated=True, bias=bias, shape=shape)
    return gate_up, weights.linear(f"{name}.down_proj", bias=bias, shape=shape and shape[::-1])


class Projector:
    """LLaVA's two-layer MLP, from `width` features to the text model's hidden size."""

    def __init__(self, config: Any, weights: Weights, width: int) -> None:
        name, text = "multi_modal_projector", config.text_config.hidden_size
        activation, bias = config.projector_hidden_act, getattr(config, "multimodal_projector_bias", True)
        self.up = weights.linear(f"{name}.linear_1", activation=activation, bias=bias, shape=(text, width))
        self.down = weights.linear(f"{name}.linear_2", bias=bias, shape=(text, text))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))


def bucketed_positions(rows: int, columns: int, side: int) -> Tensor:
    """Indices into a side x side table of position embeddings, for a grid of any shape."""
    edges = torch.arange(1 / side, 1.0, 1 / side)

    def buckets(count: int) -> Tensor:
        # The rounding is transformers': a fraction that lands just under an edge takes the lower bucket.
        fractions = torch.arange(count) * (1.0 / torch.tensor(count))
        return torch.bucketize(fractions.clamp(max=1 - 1e-6), edges, right=True)

    return (buckets(rows)[:, None] * side + buckets(columns)).flatten()


class LayerNorm:
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        self.weight, self.bias = weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias")
        self.epsilon = epsilon
        self.backend = weights.backend

    def __call__(self, x: Tensor) -> Tensor:
        if self.backend.kernels and self.backend.low_precision_matmul:
            return layer_norm(self.backend.kernels, x, self.weight, self.bias, self.epsilon)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class RmsNorm:
    """RMSNorm in float32. `offset` is added to the stored weight, whose length must be `width` if given."""

    def __init__(
        self, weights: Weights, name: str, epsilon: float, offset: float = 0, width: int = 0
    ) -> None:
        weight = weights.raw(f"{name}.weight", (width,) if width else None)
        self.weight = weight.to(weights.backend.device, torch.float32) + offset
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon).to(x.dtype)


class Block:
    """One layer of CLIP or SigLIP."""

    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name = f"tower.encoder.layers.{index}"
        self.backend = weights.backend
        self.heads = config.num_attention_heads
        self.before_attention = LayerNorm(weights, f"{name}.layer_norm1", config.layer_norm_eps)
        self.qkv = weights.linear(*(f"{name}.self_attn.{x}_proj" for x in "qkv"), bias=True)
        self.out = weights.linear(f"{name}.self_attn.out_proj", bias=True)
        self.before_mlp = LayerNorm(weights, f"{name}.layer_norm2", config.layer_norm_eps)
        self.up = weights.linear(f"{name}.mlp.fc1", activation=config.hidden_act, bias=True)
        self.down = weights.linear(f"{name}.mlp.fc2", bias=True)

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> None:
        """Updates x in place."""
        qkv = self.qkv(self.before_attention(x)).unflatten(1, (3, self.heads, -1))
        self.out.add_to(x, attend_within(self.backend, qkv, lengths))
        self.down.add_to(x, self.up(self.before_mlp(x)))


class Embedding:
    """CLIP's or SigLIP's patch embedding. `any_shape` buckets the positions, as the Idefics models do."""

    def __init__(self, config: Any, weights: Weights, any_shape: bool = False) -> None:
        clip, width = config.model_type == "clip_vision_model", config.hidden_size
        self.patch = config.patch_size
        self.side = config.image_size // config.patch_size
        self.backend = weights.backend
        self.any_shape = any_shape
        self.project = weights.linear("tower.embeddings.patch_embedding", bias=not clip)
        table = weights.tensor("tower.embeddings.position_embedding.weight", (self.side**2 + clip, width))
        self.positions = self.square = table[int(clip) :]
        if any_shape:  # computed once, because a CUDA graph cannot copy indices from the host
            self.square = self.positions[self.backend.upload(bucketed_positions(*[self.side] * 3))]
        self.class_token = weights.tensor("tower.embeddings.class_embedding") + table[0] if clip else None
        self.norm = LayerNorm(weights, "tower.pre_layrnorm", config.layer_norm_eps) if clip else None
        weights.skip("tower.embeddings.position_ids")

    def __call__(self, tiles: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Returns [tokens, width], and how many tokens each tile has."""
        grids = grids_of(tiles, self.patch)
        lengths = lengths_of(grids)
        if self.any_shape and set(grids) != {(self.side, self.side)}:
            indices = torch.cat([bucketed_positions(*grid, self.side) for grid in grids])
            x = self.positions[self.backend.upload(indices)]
        else:
            x = self.square.repeat(len(tiles), 1)
        self.project.add_to(x, patches(tiles, self.patch))
        if self.class_token is not None:
            x = torch.cat([part for tile in x.split(lengths) for part in (self.class_token[None], tile)])
            lengths = [length + 1 for length in lengths]
        return self.norm(x) if self.norm else x, lengths


class Siglip:
    """SigLIP without its pooling head."""

    def __init__(self, config: Any, weights: Weights, any_shape: bool) -> None:
        self.embed = Embedding(config, weights, any_shape)
        self.side = self.embed.side
        self.blocks = [Block(config, weights, index) for index in range(config.num_hidden_layers)]
        self.norm = LayerNorm(weights, "tower.post_layernorm", config.layer_norm_eps)
        weights.skip("tower.head.")

    def __call__(self, tiles: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Returns [tokens, width], and how many tokens each tile has."""
        x, lengths = self.embed(tiles)
        for block in self.blocks:
            block(x, lengths)
        return self.norm(x), lengths


class Features:
    """CLIP's or SigLIP's hidden states after the given numbers of layers. Deeper layers are never loaded."""

    def __init__(self, config: Any, weights: Weights, depths: Sequence[int]) -> None:
        self.embed = Embedding(config, weights)
        self.depths = depths
        self.blocks = [Block(config, weights, index) for index in range(max(depths))]
        deeper = (f"tower.encoder.layers.{index}." for index in range(max(depths), config.num_hidden_layers))
        weights.skip(*deeper, "tower.post_layernorm.", "tower.head.")

    def __call__(self, tiles: Sequence[Tensor]) -> Tensor:
        """[tiles, patches, depths * width], without a class token."""
        x, lengths = self.embed(tiles)
        states = {}
        for depth in range(len(self.blocks) + 1):
            if depth:
                self.blocks[depth - 1](x, lengths)
            if depth in self.depths:
                states[depth] = x.unflatten(0, (len(tiles), -1))[:, -(self.embed.side**2) :].clone()
        return torch.cat([states[depth] for depth in self.depths], -1)
