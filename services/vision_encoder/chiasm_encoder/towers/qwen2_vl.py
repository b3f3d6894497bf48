"""Qwen2-VL: blocks with LayerNorm and a plain MLP, each of which attends over the whole tile."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import Grid
from chiasm_encoder.towers.qwen import EPSILON, Block, Merger, PatchEmbedding, WholeTileTower
from chiasm_encoder.towers.vit import LayerNorm


def load_block(config: Any, weights: Weights, index: int) -> Block:
    name, width = f"tower.blocks.{index}", config.hidden_size
    inner = int(width * config.mlp_ratio)
    up = weights.linear(f"{name}.mlp.fc1", activation=config.hidden_act, bias=True, shape=(inner, width))
    down = weights.linear(f"{name}.mlp.fc2", bias=True, shape=(width, inner))
    return Block(config, weights, name, partial(LayerNorm, weights, epsilon=EPSILON), up, down)


class Tower(WholeTileTower):
    def __init__(self, config: Any, weights: Weights) -> None:
        # Unlike its successors, Qwen2-VL calls the tower's width embed_dim, and its output's hidden_size.
        own = config.vision_config
        widths = {"hidden_size": own.embed_dim, "out_hidden_size": own.hidden_size}
        vision = SimpleNamespace(**own.to_dict() | widths)
        super().__init__(vision, weights)
        self.embed = PatchEmbedding(vision, weights, bias=False)
        self.blocks = [load_block(vision, weights, index) for index in range(vision.depth)]
        norm = LayerNorm(weights, "tower.merger.ln_q", EPSILON)
        self.merger = Merger(vision, weights, norm, "tower.merger.mlp.0", "tower.merger.mlp.2")

    def embed_patches(self, tiles: Sequence[Tensor], grids: Sequence[Grid], order: Tensor) -> Tensor:
        return self.embed(tiles, order)

    def merge_patches(self, x: Tensor) -> Tensor:
        return self.merger(x)
