"""GLM-OCR: Qwen2.5-VL's blocks with QK norm and no windows, then a strided convolution and a gated MLP."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import Grid
from chiasm_encoder.towers.qwen import PatchEmbedding, WholeTileTower
from chiasm_encoder.towers.qwen2_5_vl import load_block
from chiasm_encoder.towers.vit import LayerNorm, RmsNorm, gated_mlp


class Merger:
    """Merges each square of patches into one embedding."""

    def __init__(self, config: Any, weights: Weights, inner: int) -> None:
        self.side, width = config.spatial_merge_size, config.out_hidden_size
        self.before_joining = RmsNorm(weights, "tower.post_layernorm", config.rms_norm_eps)
        kernel = (width, config.hidden_size, self.side, self.side)
        self.join = weights.linear("tower.downsample", bias=True, shape=kernel)
        self.project = weights.linear("tower.merger.proj", bias=False, shape=(width, width))
        self.before_mlp = LayerNorm(weights, "tower.merger.post_projection_norm", 1e-5)
        self.gate_up, self.down = gated_mlp(weights, "tower.merger", config.hidden_act, shape=(inner, width))

    def __call__(self, x: Tensor) -> Tensor:
        squares = self.before_joining(x).unflatten(0, (-1, self.side**2)).transpose(1, 2).flatten(1)
        return self.down(self.gate_up(F.gelu(self.before_mlp(self.project(self.join(squares))))))


class Tower(WholeTileTower):
    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        super().__init__(vision, weights)
        self.embed = PatchEmbedding(vision, weights, bias=True)
        epsilon = vision.rms_norm_eps
        self.blocks = [load_block(vision, weights, i, epsilon, qk_norm=True) for i in range(vision.depth)]
        self.merger = Merger(vision, weights, vision.out_hidden_size * vision.in_channels)

    def embed_patches(self, tiles: Sequence[Tensor], grids: Sequence[Grid], order: Tensor) -> Tensor:
        return self.embed(tiles, order)

    def merge_patches(self, x: Tensor) -> Tensor:
        return self.merger(x)
