"""What the towers of Qwen and GLM share. Their `order` puts the patches of each merged square together."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.cpu.rowwise import rotate_queries_and_keys
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.weights import Weights
from chiasm_encoder.towers.grids import (
    AxialRotary,
    Grid,
    grids_of,
    lengths_of,
    positions_of,
    rotate,
    squares_of,
)
from chiasm_encoder.towers.vit import LayerNorm, RmsNorm, patches

Norm = LayerNorm | RmsNorm

EPSILON = 1e-6
SYNCHRONISE_ABOVE = 16384  # patches in a batch


class PatchEmbedding:
    def __init__(self, config: Any, weights: Weights, bias: bool) -> None:
        self.patch, self.frames = config.patch_size, config.temporal_patch_size
        shape = (config.hidden_size, 3, self.frames, self.patch, self.patch)
        self.project = weights.linear("tower.patch_embed.proj", bias=bias, shape=shape)

    def __call__(self, tiles: Sequence[Tensor], order: Tensor) -> Tensor:
        # A still image fills every frame. Summing the frames' weights instead would save 0.2% of the
        # tower's matmuls, but would round 16-bit weights again and rule out an adapter on this layer.
        clips = (tile.view(3, -1, *tile.shape[-2:]).expand(-1, self.frames, -1, -1) for tile in tiles)
        return self.project(patches([clip.flatten(0, 1) for clip in clips], self.patch)[order])


class Rotary:
    """Two-dimensional RoPE: half of a head's frequencies follow a patch's row, and half its column."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend = weights.backend
        dim = config.hidden_size // config.num_heads
        self.axial = AxialRotary(self.backend, dim, config.rope_parameters["rope_theta"])

    def __call__(self, grids: Sequence[Grid], order: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, as float32 [patches, 1, 1, dim / 2]."""
        cos, sin = self.axial(self.backend.upload(positions_of(grids))[order])
        return cos.flatten(3), sin.flatten(3)


class Block:
    def __init__(
        self,
        config: Any,
        weights: Weights,
        name: str,
        norm: Callable[[str], Norm],
        up: Linear,
        down: Linear,
        qk_norm: bool = False,
        bias: bool = True,
    ) -> None:
        width = config.hidden_size
        self.backend = weights.backend
        self.heads = config.num_heads
        self.before_attention = norm(f"{name}.norm1")
        self.qkv = weights.linear(f"{name}.attn.qkv", bias=bias, shape=(3 * width, width))
        self.qk_norms = [norm(f"{name}.attn.{x}_norm") for x in "qk" if qk_norm]
        self.out = weights.linear(f"{name}.attn.proj", bias=bias, shape=(width, width))
        self.before_mlp = norm(f"{name}.norm2")
        self.up, self.down = up, down

    def __call__(self, x: Tensor, lengths: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        """Updates x in place."""
        self.out.add_to(x, self._attend(self.before_attention(x), lengths, cos, sin))
        self.down.add_to(x, self.up(self.before_mlp(x)))
        if x.is_cuda and len(x) > SYNCHRONISE_ABOVE:
            # The heartbeat counts kernel launches, so a long wait at the end would look like a stall.
            torch.cuda.synchronize(x.device)

    def _attend(self, x: Tensor, lengths: Sequence[int], cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))
        for part, norm in enumerate(self.qk_norms):
            qkv[:, part] = norm(qkv[:, part])
        if self.backend.kernels and self.backend.low_precision_matmul:
            rotate_queries_and_keys(self.backend.kernels, qkv, cos, sin)
        else:
            rotate(qkv[:, :2], cos, sin)
        return attend_within(self.backend, qkv, lengths)


class Merger:
    """Merges each square of patches into one embedding. The norm spans either a patch or a whole square."""

    def __init__(self, config: Any, weights: Weights, norm: Norm, up: str, down: str) -> None:
        self.norm = norm
        joined = config.hidden_size * config.spatial_merge_size**2
        self.up = weights.linear(up, activation="gelu", bias=True, shape=(joined, joined))
        self.down = weights.linear(down, bias=True, shape=(config.out_hidden_size, joined))

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.norm(x.view(-1, len(self.norm.weight)))
        return self.down(self.up(normed.view(-1, self.up.inputs)))


class WholeTileTower(ABC):
    """A tower whose every block attends over the whole tile, with one merger after the last block."""

    fixed_shape = False
    blocks: Sequence[Block]

    def __init__(self, config: Any, weights: Weights) -> None:
        self.backend, self.patch, self.side = weights.backend, config.patch_size, config.spatial_merge_size
        self.rotary = Rotary(config, weights)

    @abstractmethod
    def embed_patches(self, tiles: Sequence[Tensor], grids: Sequence[Grid], order: Tensor) -> Tensor:
        """The first block's input, with the patches in `order`."""

    @abstractmethod
    def merge_patches(self, x: Tensor) -> Tensor:
        """One embedding for each square of the last block's output."""

    def __call__(self, tiles: Sequence[Tensor]) -> list[Tensor]:
        grids = grids_of(tiles, self.patch)
        order = self.backend.upload(squares_of(grids, self.side).flatten())
        x, lengths = self.embed_patches(tiles, grids, order), lengths_of(grids)
        cos, sin = self.rotary(grids, order)
        for block in self.blocks:
            block(x, lengths, cos, sin)
        return list(self.merge_patches(x).split(lengths_of(grids, self.side)))
