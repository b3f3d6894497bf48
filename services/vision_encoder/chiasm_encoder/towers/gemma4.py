"""Gemma 4: a vision transformer with two-dimensional RoPE, an average pool and a linear layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.linear import ACTIVATIONS
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import AxialRotary, grids_of, lengths_of, positions_of, rotate, squares_of
from chiasm_encoder.towers.vit import RmsNorm, patches

Layer = Callable[[Tensor], Tensor]


def interleaved_patches(tiles: Sequence[Tensor], side: int) -> Tensor:
    """[patches, side * side * 3], with the channel as the innermost axis."""
    return patches(tiles, side).view(-1, 3, side * side).transpose(1, 2).flatten(1)


class ClippedLinear:
    """A linear layer whose inputs and outputs are clamped to bounds that the checkpoint stores."""

    def __init__(self, weights: Weights, name: str, shape: tuple[int, int]) -> None:
        self.linear = weights.linear(f"{name}.linear", bias=False, shape=shape)
        self.input_range, self.output_range = (
            (float(weights.raw(f"{name}.{side}_min")), float(weights.raw(f"{name}.{side}_max")))
            for side in ("input", "output")
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.clamp(*self.input_range)).clamp_(*self.output_range)


def load_stack(config: Any, weights: Weights, names: Sequence[str], shape: tuple[int, int]) -> Layer:
    """Linear layers with concatenated outputs. Clipped ones cannot be fused, since their inputs differ."""
    if not config.use_clipped_linears:
        return weights.linear(*(f"{name}.linear" for name in names), bias=False, shape=shape)
    layers = [ClippedLinear(weights, name, shape) for name in names]
    return layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], 1)


def load_gate_up(config: Any, weights: Weights, name: str) -> Layer:
    names, shape = [f"{name}.gate_proj", f"{name}.up_proj"], (config.intermediate_size, config.hidden_size)
    activation = config.hidden_activation
    if not config.use_clipped_linears:
        halves = (f"{name}.linear" for name in names)
        return weights.linear(*halves, activation=activation, gated=True, bias=False, shape=shape)
    gate, up = (ClippedLinear(weights, name, shape) for name in names)
    activate = ACTIVATIONS[activation].plain
    return lambda x: activate(gate(x)).mul_(up(x))


class Block:
    def __init__(self, config: Any, weights: Weights, index: int) -> None:
        name, width, dim = f"tower.encoder.layers.{index}", config.hidden_size, config.head_dim
        self.backend = weights.backend
        self.heads, self.epsilon = config.num_attention_heads, config.rms_norm_eps

        def norm(part: str) -> RmsNorm:
            return RmsNorm(weights, f"{name}.{part}", self.epsilon)

        self.before_attention = norm("input_layernorm")
        qkv = [f"{name}.self_attn.{x}_proj" for x in "qkv"]
        self.qkv = load_stack(config, weights, qkv, (self.heads * dim, width))
        # Gemma 4 does not scale attention scores, so the query norm cancels the scale of `attend_within`.
        query, key = norm("self_attn.q_norm").weight * dim**0.5, norm("self_attn.k_norm").weight
        self.gains = torch.stack([query, key, torch.ones_like(key)])[:, None]
        self.out = load_stack(config, weights, [f"{name}.self_attn.o_proj"], (width, self.heads * dim))
        self.after_attention = norm("post_attention_layernorm")
        self.before_mlp = norm("pre_feedforward_layernorm")
        self.gate_up = load_gate_up(config, weights, f"{name}.mlp")
        self.down = load_stack(config, weights, [f"{name}.mlp.down_proj"], (width, config.intermediate_size))
        self.after_mlp = norm("post_feedforward_layernorm")

    def __call__(self, x: Tensor, lengths: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        """Updates x in place."""
        qkv = self.qkv(self.before_attention(x)).unflatten(1, (3, self.heads, -1))
        qkv = F.rms_norm(qkv.float(), qkv.shape[-1:], eps=self.epsilon).mul_(self.gains)
        rotate(qkv[:, :2].unflatten(-1, (2, -1)), cos, sin)  # each half of a head rotates on its own
        x += self.after_attention(self.out(attend_within(self.backend, qkv.to(x.dtype), lengths)))
        x += self.after_mlp(self.down(self.gate_up(self.before_mlp(x))))


class Projector:
    """An RMSNorm that has no weight, then a linear layer."""

    def __init__(self, config: Any, weights: Weights, width: int) -> None:
        self.dtype, self.epsilon = weights.backend.dtype, config.vision_config.rms_norm_eps
        shape = (config.text_config.hidden_size, width)
        self.linear = weights.linear("embed_vision.embedding_projection", bias=False, shape=shape)

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(F.rms_norm(x.float(), x.shape[1:], eps=self.epsilon).to(self.dtype))


class Tower:
    fixed_shape = False

    def __init__(self, config: Any, weights: Weights) -> None:
        vision, width = config.vision_config, config.vision_config.hidden_size
        self.backend = weights.backend
        self.patch, self.pool = vision.patch_size, vision.pooling_kernel_size
        embedder = "tower.patch_embedder"
        self.embed = weights.linear(f"{embedder}.input_proj", bias=False, shape=(width, 3 * self.patch**2))
        self.by_column, self.by_row = weights.tensor(
            f"{embedder}.position_embedding_table", (2, vision.position_embedding_size, width)
        )
        self.rotary = AxialRotary(self.backend, vision.head_dim, vision.rope_parameters["rope_theta"])
        self.blocks = [Block(vision, weights, index) for index in range(vision.num_hidden_layers)]
        names = ("tower.std_bias", "tower.std_scale") if vision.standardize else ()
        self.standard = [
            weights.raw(name, (width,)).to(self.backend.device, torch.float32, copy=True) for name in names
        ]
        self.project = Projector(config, weights, width)

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.patch)
        lengths = lengths_of(grids)
        positions = self.backend.upload(positions_of(grids))

        x = self.by_column[positions[:, 1]] + self.by_row[positions[:, 0]]
        self.embed.add_to(x, 2 * interleaved_patches(tiles, self.patch) - 1)
        cos, sin = self.rotary(positions.flip(1))
        for block in self.blocks:
            block(x, lengths, cos, sin)
        # In float32, since the scaled states can be past float16's range.
        pooled = x[self.backend.upload(squares_of(grids, self.pool))].float().mean(1) * x.shape[1] ** 0.5
        if self.standard:
            bias, scale = self.standard
            pooled = (pooled - bias) * scale
        return list(self.project(pooled).split(lengths_of(grids, self.pool)))
