"""Segment Anything's vision transformer: window and global attention with relative positions, and a neck."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import LayerNorm, patches

QUERIES_AT_ONCE = 512  # of global attention, which has a bias for each pair of patches


class Convolution:
    """A square convolution with no bias, as a matmul over [height, width, channels]."""

    def __init__(
        self, weights: Weights, name: str, inputs: int, outputs: int, size: int, stride: int = 1
    ) -> None:
        self.linear = weights.linear(name, bias=False, shape=(outputs, inputs, size, size))
        self.size, self.stride = size, stride

    def __call__(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, *[self.size // 2] * 4))
        squares = padded.unfold(0, self.size, self.stride).unfold(1, self.size, self.stride)
        return self.linear(squares.flatten(2))


def by_distance(table: Tensor, side: int) -> Tensor:
    """[side, side, dim]: the embedding of each query coordinate's distance from each key coordinate."""
    resized = F.interpolate(table.T[None], 2 * side - 1, mode="linear")[0].T
    coordinates = torch.arange(side, device=table.device)
    return resized[coordinates[:, None] - coordinates + side - 1]


class Block:
    def __init__(self, config: Any, weights: Weights, name: str, is_global: bool) -> None:
        width, inner = config.hidden_size, config.mlp_dim
        self.backend, self.heads = weights.backend, config.num_attention_heads
        self.window = 0 if is_global else config.window_size
        self.before_attention = LayerNorm(weights, f"{name}.layer_norm1", config.layer_norm_eps)
        self.qkv = weights.linear(f"{name}.attn.qkv", bias=config.qkv_bias, shape=(3 * width, width))
        self.out = weights.linear(f"{name}.attn.proj", bias=True, shape=(width, width))
        table = 2 * (self.window or config.image_size // config.patch_size) - 1, width // self.heads
        self.by_row, self.by_column = (weights.tensor(f"{name}.attn.rel_pos_{x}", table) for x in "hw")
        self.before_mlp = LayerNorm(weights, f"{name}.layer_norm2", config.layer_norm_eps)
        self.up = weights.linear(
            f"{name}.mlp.lin1", activation=config.hidden_act, bias=True, shape=(inner, width)
        )
        self.down = weights.linear(f"{name}.mlp.lin2", bias=True, shape=(width, inner))

    def __call__(self, x: Tensor, side: int) -> None:
        """Updates the [side * side, width] patches of one tile in place."""
        window = self.window or side
        across = -(-side // window)
        # The zeros that fill the last windows are attended to like any patch.
        padded = F.pad(
            self.before_attention(x).view(side, side, -1), (0, 0, *[0, across * window - side] * 2)
        )
        windows = padded.view(across, window, across, window, -1).transpose(1, 2).flatten(0, 1)
        mixed = self._attend(self.qkv(windows)).unflatten(0, (across, across)).transpose(1, 2)
        self.out.add_to(x, mixed.reshape(padded.shape)[:side, :side].flatten(0, 1))
        self.down.add_to(x, self.up(self.before_mlp(x)))

    def _attend(self, qkv: Tensor) -> Tensor:
        """[windows, side, side, 3 * width] → [windows, side, side, width]."""
        side = qkv.shape[1]
        queries, keys, values = qkv.unflatten(3, (3, self.heads, -1)).permute(3, 0, 4, 1, 2, 5)
        to_rows = torch.einsum("nhyxd,ykd->nhyxk", queries, by_distance(self.by_row, side)).flatten(2, 3)
        to_columns = torch.einsum("nhyxd,xkd->nhyxk", queries, by_distance(self.by_column, side)).flatten(
            2, 3
        )
        queries, keys, values = (each.flatten(2, 3) for each in (queries, keys, values))
        parts = []
        for first in range(0, side * side, QUERIES_AT_ONCE):
            some = slice(first, first + QUERIES_AT_ONCE)
            bias = (to_rows[:, :, some, :, None] + to_columns[:, :, some, None, :]).flatten(3).contiguous()
            parts.append(F.scaled_dot_product_attention(queries[:, :, some], keys, values, bias))
            self.backend.heartbeat.beat()
        return torch.cat(parts, 2).transpose(1, 2).reshape(len(qkv), side, side, -1)


class Sam:
    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        width, neck, self.patch = config.hidden_size, config.output_channels, config.patch_size
        kernel, side = (width, 3, self.patch, self.patch), config.image_size // self.patch
        self.embed = weights.linear(f"{name}.patch_embed.projection", bias=True, shape=kernel)
        self.positions = weights.tensor(f"{name}.pos_embed", (1, side, side, width))
        self.blocks = [
            Block(config, weights, f"{name}.layers.{index}", index in config.global_attn_indexes)
            for index in range(config.num_hidden_layers)
        ]
        self.neck = [
            (
                Convolution(weights, f"{name}.neck.conv{n}", inputs, neck, size),
                LayerNorm(weights, f"{name}.neck.layer_norm{n}", 1e-6),
            )
            for n, inputs, size in [(1, width, 1), (2, neck, 3)]
        ]

    def __call__(self, tile: Tensor) -> Tensor:
        """A square tile of [3, height, width] → [rows, columns, channels]."""
        side, table = tile.shape[1] // self.patch, self.positions.permute(0, 3, 1, 2)
        if table.shape[2] != side:
            table = F.interpolate(table.float(), (side, side), mode="bicubic", antialias=True).to(table.dtype)
        x = self.embed(patches([tile], self.patch)).add_(table[0].flatten(1).T)
        for block in self.blocks:
            block(x, side)
        x = x.view(side, side, -1)
        for convolution, norm in self.neck:
            x = norm(convolution(x).flatten(0, 1)).view(side, side, -1)
        return x
