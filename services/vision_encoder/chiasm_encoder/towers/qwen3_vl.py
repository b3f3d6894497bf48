"""Qwen3-VL and Qwen3.5: position embeddings that are interpolated to each tile, and Qwen3-VL's DeepStack."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import Grid, grids_of, lengths_of, squares_of
from chiasm_encoder.towers.qwen import EPSILON, Block, Merger, PatchEmbedding, Rotary
from chiasm_encoder.towers.vit import LayerNorm


class PositionTable:
    def __init__(self, config: Any, weights: Weights) -> None:
        side, width = math.isqrt(config.num_position_embeddings), config.hidden_size
        table = weights.tensor("tower.pos_embed.weight", (side * side, width))
        self.table = table.float().view(1, side, side, width).permute(0, 3, 1, 2)

    def __call__(self, grids: Sequence[Grid]) -> Tensor:
        """float32 [patches, width], each tile's in row-major order."""
        resized = (F.interpolate(self.table, grid, mode="bilinear", align_corners=True) for grid in grids)
        return torch.cat([table.permute(0, 2, 3, 1).flatten(0, 2) for table in resized])


def load_block(config: Any, weights: Weights, index: int) -> Block:
    name, width, inner = f"tower.blocks.{index}", config.hidden_size, config.intermediate_size
    up = weights.linear(
        f"{name}.mlp.linear_fc1", activation=config.hidden_act, bias=True, shape=(inner, width)
    )
    down = weights.linear(f"{name}.mlp.linear_fc2", bias=True, shape=(width, inner))
    return Block(config, weights, name, partial(LayerNorm, weights, epsilon=EPSILON), up, down)


def load_merger(config: Any, weights: Weights, name: str) -> Merger:
    norm = LayerNorm(weights, f"{name}.norm", EPSILON)
    return Merger(config, weights, norm, f"{name}.linear_fc1", f"{name}.linear_fc2")


class Tower:
    """Each embedding is the last block's output, concatenated with those of the DeepStack blocks."""

    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        self.backend = weights.backend
        self.merge = vision.spatial_merge_size
        self.embed = PatchEmbedding(vision, weights, bias=True)
        self.positions = PositionTable(vision, weights)
        self.rotary = Rotary(vision, weights)
        self.blocks = [load_block(vision, weights, index) for index in range(vision.depth)]
        self.merger = load_merger(vision, weights, "tower.merger")
        self.deepstack = {
            block: load_merger(vision, weights, f"tower.deepstack_merger_list.{number}")
            for number, block in enumerate(getattr(vision, "deepstack_visual_indexes", ()))
        }

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.embed.patch)
        order = self.backend.upload(squares_of(grids, self.merge).flatten())
        x, lengths = self.embed(tiles, order), lengths_of(grids)
        x += self.positions(grids)[order]
        cos, sin = self.rotary(grids, order)
        sets = []
        for index, block in enumerate(self.blocks):
            block(x, lengths, cos, sin)
            if index in self.deepstack:
                sets.append(self.deepstack[index](x))
        return list(torch.cat([self.merger(x), *sets], 1).split(lengths_of(grids, self.merge)))
