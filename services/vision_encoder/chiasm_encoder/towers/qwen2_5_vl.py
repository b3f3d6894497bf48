"""Qwen2.5-VL: most blocks attend within windows, and a few over the whole tile."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import Grid, grids_of, lengths_of, squares_of
from chiasm_encoder.towers.qwen import EPSILON, Block, Merger, PatchEmbedding, Rotary
from chiasm_encoder.towers.vit import RmsNorm, gated_mlp


def windows_of(grids: Sequence[Grid], merge: int, side: int) -> Tensor:
    """Each merged token's window, numbered across all tiles. A window has side² tokens, fewer at an edge."""
    numbers, first = [], 0
    for grid in grids:
        rows, columns = (length // merge for length in grid)
        down, across = math.ceil(rows / side), math.ceil(columns / side)
        tile = (torch.arange(rows) // side)[:, None] * across + torch.arange(columns) // side
        numbers.append(first + tile.flatten())
        first += down * across
    return torch.cat(numbers)


def load_block(
    config: Any, weights: Weights, index: int, epsilon: float = EPSILON, qk_norm: bool = False
) -> Block:
    name, width, inner = f"tower.blocks.{index}", config.hidden_size, config.intermediate_size
    up, down = gated_mlp(weights, f"{name}.mlp", config.hidden_act, bias=True, shape=(inner, width))
    return Block(config, weights, name, partial(RmsNorm, weights, epsilon=epsilon), up, down, qk_norm)


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        self.backend = weights.backend
        self.merge = vision.spatial_merge_size
        self.window = vision.window_size // vision.patch_size // self.merge  # its side, in merged tokens
        self.unwindowed = set(vision.fullatt_block_indexes)
        self.embed = PatchEmbedding(vision, weights, bias=False)
        self.rotary = Rotary(vision, weights)
        self.blocks = [load_block(vision, weights, index) for index in range(vision.depth)]
        norm = RmsNorm(weights, "tower.merger.ln_q", EPSILON)
        self.merger = Merger(vision, weights, norm, "tower.merger.mlp.0", "tower.merger.mlp.2")

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.embed.patch)
        windows = windows_of(grids, self.merge, self.window)
        by_window = windows.argsort(stable=True)
        order = self.backend.upload(squares_of(grids, self.merge)[by_window].flatten())
        tile_lengths = lengths_of(grids)
        window_lengths = (windows.bincount() * self.merge**2).tolist()

        x = self.embed(tiles, order)
        cos, sin = self.rotary(grids, order)
        for index, block in enumerate(self.blocks):
            block(x, tile_lengths if index in self.unwindowed else window_lengths, cos, sin)
        embeddings = self.merger(x)[self.backend.upload(by_window.argsort())]
        return list(embeddings.split(lengths_of(grids, self.merge)))
