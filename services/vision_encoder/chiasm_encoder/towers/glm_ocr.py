"""GLM-OCR: Qwen2.5-VL's blocks with QK norm and no windows, then a strided convolution and a gated MLP."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import grids_of, lengths_of, squares_of
from chiasm_encoder.towers.qwen import PatchEmbedding, Rotary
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


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision = config.vision_config
        self.backend = weights.backend
        self.embed = PatchEmbedding(vision, weights, bias=True)
        self.rotary = Rotary(vision, weights)
        epsilon = vision.rms_norm_eps
        self.blocks = [load_block(vision, weights, i, epsilon, qk_norm=True) for i in range(vision.depth)]
        self.merger = Merger(vision, weights, vision.out_hidden_size * vision.in_channels)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.embed.patch)
        order = self.backend.upload(squares_of(grids, self.merger.side).flatten())
        x, lengths = self.embed(tiles, order), lengths_of(grids)
        cos, sin = self.rotary(grids, order)
        for block in self.blocks:
            block(x, lengths, cos, sin)
        return list(self.merger(x).split(lengths_of(grids, self.merger.side)))
