"""Pixtral and Mistral 3: a transformer that rotates by row and column, maybe a patch merger, and an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.vit import patches

PROJECTOR = "multi_modal_projector"


class RmsNorm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float = 1e-5) -> None:
        self.weight = weights.tensor(f"{name}.weight", (width,))
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, eps=self.epsilon).to(x.dtype) * self.weight


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name, width, inner = f"tower.transformer.layers.{index}", config.hidden_size, config.intermediate_size
        self.backend = weights.backend
        self.heads = config.num_attention_heads
        self.before_attention = RmsNorm(weights, f"{name}.attention_norm", width)
        qkv = (f"{name}.attention.{x}_proj" for x in "qkv")
        self.qkv = weights.linear(*qkv, bias=False, shape=(width, width))
        self.out = weights.linear(f"{name}.attention.o_proj", bias=False, shape=(width, width))
        self.before_mlp = RmsNorm(weights, f"{name}.ffn_norm", width)
        gate_up = (f"{name}.feed_forward.{x}_proj" for x in ("gate", "up"))
        self.gate_up = weights.linear(
            *gate_up, activation=config.hidden_act, gated=True, bias=False, shape=(inner, width)
        )
        self.down = weights.linear(f"{name}.feed_forward.down_proj", bias=False, shape=(width, inner))

    def __call__(self, x: Tensor, lengths: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        """Updates x in place. cos and sin are [tokens, 1, 1, dim / 2]."""
        qkv = self.qkv(self.before_attention(x)).unflatten(1, (3, self.heads, -1))
        a, b = qkv[:, :2].chunk(2, -1)
        qkv[:, :2] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        self.out.add_to(x, attend_within(self.backend, qkv, lengths))
        self.down.add_to(x, self.gate_up(self.before_mlp(x)))


class Merger:
    """Makes one token of each square of patches."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.side, width = config.spatial_merge_size, config.vision_config.hidden_size
        self.norm = RmsNorm(weights, f"{PROJECTOR}.norm", width, config.text_config.rms_norm_eps)
        self.merge = weights.linear(
            f"{PROJECTOR}.patch_merger.merging_layer", bias=False, shape=(width, width * self.side**2)
        )

    def __call__(self, x: Tensor, grids: Sequence[tuple[int, int]]) -> Tensor:
        squares = [
            # [squares down, squares across, width, side, side]
            part.view(*grid, -1).unfold(0, self.side, self.side).unfold(1, self.side, self.side)
            for part, grid in zip(self.norm(x).split([r * c for r, c in grids]), grids, strict=True)
        ]
        return self.merge(torch.cat([part.flatten(2).flatten(0, 1) for part in squares]))


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.backend = weights.backend
        self.patch = vision.patch_size
        self.embed = weights.linear("tower.patch_conv", bias=False, shape=(width, 3, self.patch, self.patch))
        self.norm = RmsNorm(weights, "tower.ln_pre", width)
        self.blocks = [Block(vision, weights, index) for index in range(vision.num_hidden_layers)]
        self.merger = Merger(config, weights) if config.model_type == "mistral3" else None
        text, bias, activation = (
            config.text_config.hidden_size,
            config.multimodal_projector_bias,
            config.projector_hidden_act,
        )
        self.up = weights.linear(
            f"{PROJECTOR}.linear_1", activation=activation, bias=bias, shape=(text, width)
        )
        self.project = weights.linear(f"{PROJECTOR}.linear_2", bias=bias, shape=(text, text))
        dim = width // vision.num_attention_heads
        frequencies = 1.0 / vision.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
        # [2, dim / 4]: rows take the even frequencies, and columns the odd ones.
        self.frequencies = frequencies.view(-1, 2).T.to(weights.backend.device)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = [(tile.shape[1] // self.patch, tile.shape[2] // self.patch) for tile in tiles]
        lengths = [rows * columns for rows, columns in grids]
        x = self.norm(self.embed(patches(tiles, self.patch)))
        places = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
        angles = (self.backend.upload(places)[:, :, None] * self.frequencies).reshape(len(x), 1, 1, -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            block(x, lengths, cos, sin)
        if self.merger:
            x, lengths = self.merger(x, grids), [length // self.merger.side**2 for length in lengths]
        return list(self.project(self.up(x)).split(lengths))
