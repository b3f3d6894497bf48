"""Pixtral and Mistral 3: a vision transformer with two-dimensional RoPE, Mistral 3's patch merger, an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import Grid, grids_of, lengths_of, positions_of, rotate, squares_of
from chiasm_encoder.towers.vit import Projector, RmsNorm, gated_mlp, patches

EPSILON = 1e-5


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name, width = f"tower.transformer.layers.{index}", config.hidden_size
        self.backend = weights.backend
        self.heads = config.num_attention_heads
        self.before_attention = RmsNorm(weights, f"{name}.attention_norm", EPSILON, width=width)
        qkv = (f"{name}.attention.{x}_proj" for x in "qkv")
        self.qkv = weights.linear(*qkv, bias=False, shape=(width, width))
        self.out = weights.linear(f"{name}.attention.o_proj", bias=False, shape=(width, width))
        self.before_mlp = RmsNorm(weights, f"{name}.ffn_norm", EPSILON, width=width)
        shape = (config.intermediate_size, width)
        self.gate_up, self.down = gated_mlp(weights, f"{name}.feed_forward", config.hidden_act, shape=shape)

    def __call__(self, x: Tensor, lengths: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        """Updates x in place. cos and sin are [tokens, 1, 1, dim / 2]."""
        qkv = self.qkv(self.before_attention(x)).unflatten(1, (3, self.heads, -1))
        rotate(qkv[:, :2], cos, sin)
        self.out.add_to(x, attend_within(self.backend, qkv, lengths))
        self.down.add_to(x, self.gate_up(self.before_mlp(x)))


class Merger:
    """Merges each square of patches into one token."""

    def __init__(self, config: Any, weights: Weights) -> None:
        name, width = "multi_modal_projector", config.vision_config.hidden_size
        self.backend, self.side = weights.backend, config.spatial_merge_size
        self.norm = RmsNorm(weights, f"{name}.norm", config.text_config.rms_norm_eps, width=width)
        shape = (width, width * self.side**2)
        self.merge = weights.linear(f"{name}.patch_merger.merging_layer", bias=False, shape=shape)

    def __call__(self, x: Tensor, grids: Sequence[Grid]) -> Tensor:
        squares = self.norm(x)[self.backend.upload(squares_of(grids, self.side))]
        return self.merge(squares.transpose(1, 2).flatten(1))


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.backend = weights.backend
        self.patch = vision.patch_size
        self.embed = weights.linear("tower.patch_conv", bias=False, shape=(width, 3, self.patch, self.patch))
        self.norm = RmsNorm(weights, "tower.ln_pre", EPSILON, width=width)
        self.blocks = [Block(vision, weights, index) for index in range(vision.num_hidden_layers)]
        self.merger = Merger(config, weights) if config.model_type == "mistral3" else None
        self.project = Projector(config, weights, width)
        dim = width // vision.num_attention_heads
        frequencies = 1.0 / vision.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
        # [2, dim / 4]: a patch's row takes the even frequencies, and its column the odd ones.
        self.frequencies = frequencies.view(-1, 2).T.to(weights.backend.device)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.patch)
        x, lengths = self.norm(self.embed(patches(tiles, self.patch))), lengths_of(grids)
        positions = self.backend.upload(positions_of(grids))
        angles = (positions[:, :, None] * self.frequencies).reshape(len(x), 1, 1, -1)
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            block(x, lengths, cos, sin)
        if self.merger:
            x, lengths = self.merger(x, grids), lengths_of(grids, self.merger.side)
        return list(self.project(x).split(lengths))
