"""GLM-4.6V: GLM-OCR's tower with resized position embeddings, and with no biases or QK norm in its blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.glm_ocr import Merger
from chiasm_encoder.towers.grids import Grid, resized_positions
from chiasm_encoder.towers.qwen import Block, PatchEmbedding, WholeTileTower
from chiasm_encoder.towers.vit import RmsNorm, gated_mlp


def load_block(config: Any, weights: Weights, index: int) -> Block:
    # The MLP is as wide as the tower's output. intermediate_size is the width of the merger's MLP.
    name, shape = f"tower.blocks.{index}", (config.out_hidden_size, config.hidden_size)
    up, down = gated_mlp(weights, f"{name}.mlp", config.hidden_act, shape=shape)
    norm = partial(RmsNorm, weights, epsilon=config.rms_norm_eps)
    return Block(config, weights, name, norm, up, down, bias=False)


class Tower(WholeTileTower):
    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        super().__init__(vision, weights)
        self.embed = PatchEmbedding(vision, weights, bias=True)
        self.norm = RmsNorm(weights, "tower.post_conv_layernorm", vision.rms_norm_eps)
        table = ((vision.image_size // vision.patch_size) ** 2, vision.hidden_size)
        self.positions = weights.tensor("tower.embeddings.position_embedding.weight", table)
        self.blocks = [load_block(vision, weights, index) for index in range(vision.depth)]
        self.merger = Merger(vision, weights, vision.intermediate_size)

    def embed_patches(self, tiles: Sequence[Tensor], grids: Sequence[Grid], order: Tensor) -> Tensor:
        return (
            self.norm(self.embed(tiles, order)) + resized_positions(self.positions, grids, "bicubic")[order]
        )

    def merge_patches(self, x: Tensor) -> Tensor:
        return self.merger(x)
