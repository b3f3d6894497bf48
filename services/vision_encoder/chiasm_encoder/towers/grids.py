"""For towers whose tiles vary in size: the positions of their patches, and two-dimensional RoPE."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend

Grid = tuple[int, int]  # a tile's rows and columns of patches


def grids_of(tiles: Sequence[Tensor], patch: int) -> list[Grid]:
    return [(tile.shape[-2] // patch, tile.shape[-1] // patch) for tile in tiles]


def lengths_of(grids: Sequence[Grid], merge: int = 1) -> list[int]:
    """The number of tokens in each tile, once each merge x merge square of patches has become one."""
    return [(rows // merge) * (columns // merge) for rows, columns in grids]


def positions_of(grids: Sequence[Grid]) -> Tensor:
    """[patches, 2]: each patch's row and column, for the concatenated tiles."""
    return torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])


def squares_of(grids: Sequence[Grid], side: int) -> Tensor:
    """[squares, side * side]: the patches that merge into each token, as indices into all tiles' patches."""
    lengths = lengths_of(grids)
    tiles = map(Tensor.view, torch.arange(sum(lengths)).split(lengths), grids)
    return torch.cat([x.unfold(0, side, side).unfold(1, side, side).reshape(-1, side * side) for x in tiles])


def resized_positions(table: Tensor, grids: Sequence[Grid], mode: str) -> Tensor:
    """[patches, width]: a square table of position embeddings, interpolated to each tile's grid."""
    square = table.float().T.unflatten(1, (math.isqrt(len(table)), -1))[None]
    return torch.cat(
        [F.interpolate(square, grid, mode=mode)[0].flatten(1).T.to(table.dtype) for grid in grids]
    )


class AxialRotary:
    """RoPE in which each of a patch's two coordinates rotates half of a head, at the same frequencies."""

    def __init__(self, backend: Backend, dim: int, theta: float) -> None:
        half = dim // 2
        self.frequencies = (1.0 / theta ** (torch.arange(0, half, 2) / half)).to(backend.device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, as float32 [patches, 1, 1, 2, dim / 4]."""
        angles = positions[:, None, None, :, None] * self.frequencies
        return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Applies half-split RoPE to the last axis, in place. It computes in float32 and rounds once."""
    first, second = x.chunk(2, -1)
    first_sin = first * sin
    torch.addcmul(first * cos, second, sin, value=-1, out=first)
    torch.addcmul(first_sin, second, cos, out=second)
