"""The parts of a vision transformer. Tiles lie end to end as [tokens, width], so nothing is padded."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.weights import Weights


def patches(tiles: Sequence[Tensor], side: int) -> Tensor:
    """[3, height, width] tiles → [patches, 3 * side * side], row by row. A ragged edge is dropped."""
    return torch.cat(
        [
            tile.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(0, 1)
            for tile in tiles
        ]
    ).flatten(1)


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

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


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


class Siglip:
    """SigLIP without its pooling head. With `any_shape`, as the Idefics models use it."""

    def __init__(self, config: Any, weights: Weights, any_shape: bool) -> None:
        self.patch = config.patch_size
        self.side = config.image_size // config.patch_size
        self.any_shape = any_shape
        self.embed = weights.linear("tower.embeddings.patch_embedding", bias=True)
        shape = (self.side**2, config.hidden_size)
        self.positions = weights.tensor("tower.embeddings.position_embedding.weight", shape)
        self.blocks = [Block(config, weights, index) for index in range(config.num_hidden_layers)]
        self.norm = LayerNorm(weights, "tower.post_layernorm", config.layer_norm_eps)

    def __call__(self, tiles: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """[tokens, width], and how many tokens each tile has."""
        grids = [(tile.shape[1] // self.patch, tile.shape[2] // self.patch) for tile in tiles]
        lengths = [rows * columns for rows, columns in grids]
        if self.any_shape:
            x = self.positions[torch.cat([bucketed_positions(*grid, self.side) for grid in grids])]
        else:
            x = self.positions.repeat(len(tiles), 1)
        self.embed.add_to(x, patches(tiles, self.patch))
        for block in self.blocks:
            block(x, lengths)
        return self.norm(x), lengths
