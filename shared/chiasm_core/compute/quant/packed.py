"""A quantised matrix in device memory, for Triton and plain torch. The C kernels have their own layout."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.checkpoint.compression import Format
from chiasm_core.compute.quant.quantised import (
    FP8_BLOCK,
    SYMMETRIC_ZERO,
    Quantised,
    pack_nibbles,
    unpack_nibbles,
)

PAIRS = {"int4": 4, "int8": 2}  # pairs of levels in an int32


def shuffle(levels: Tensor, pairs: int, adjacent: int) -> Tensor:
    """Reorders levels so that those which one thread feeds to a tensor core lie in one int32.

    Four threads take `adjacent` pairs each, in turn. A pair's levels are 16 bits apart, for one mask to get.
    """
    padded = F.pad(levels, (0, -levels.shape[1] % (8 * pairs)))
    runs: Tensor = padded.unflatten(1, (-1, pairs // adjacent, 4, adjacent, 2))
    return runs.permute(0, 1, 3, 5, 2, 4).flatten(1)


def unshuffle(levels: Tensor, pairs: int, adjacent: int) -> Tensor:
    runs: Tensor = levels.unflatten(1, (-1, 4, 2, pairs // adjacent, adjacent))
    return runs.permute(0, 1, 4, 2, 5, 3).flatten(1)


@dataclass(frozen=True)
class Packed:
    format: Format
    inputs: int
    data: Tensor  # uint8 [rows, inputs]. In int4 a byte holds two levels, the first in its low half.
    scales: Tensor  # float32 [rows, groups]
    offsets: Tensor
    adjacent: int = 0  # the argument that `shuffle` was given, or 0 if the levels are in plain order

    @classmethod
    def of(cls, weight: Quantised, device: torch.device, adjacent: int = 0) -> "Packed":
        data, inputs = weight.levels, weight.shape[1]
        if adjacent := adjacent * (weight.format in PAIRS):
            data = shuffle(data.to(device), PAIRS[weight.format], adjacent)
        if weight.format == "int4":
            data = pack_nibbles(F.pad(data, (0, data.shape[1] % 2)))
        parts = (data, weight.scales, weight.offsets)
        copies = (part.to(device, copy=True, memory_format=torch.contiguous_format) for part in parts)
        data, scales, offsets = copies
        return cls(weight.format, inputs, data, scales, offsets, adjacent)

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.data, self.scales, self.offsets

    @cached_property
    def symmetric(self) -> bool:
        return torch.equal(self.offsets, -SYMMETRIC_ZERO[self.format] * self.scales)

    @cached_property
    def block_scales(self) -> Tensor | None:
        """For fp8 in square blocks, their scales as cuBLAS takes them: rows padded to a multiple of four."""
        if self.format != "fp8" or self.group != FP8_BLOCK or len(self.data) % FP8_BLOCK:
            return None
        blocks = self.scales.unflatten(0, (-1, FP8_BLOCK))
        if not torch.equal(blocks, blocks[:, :1].expand_as(blocks)):
            return None
        return F.pad(blocks[:, 0], (0, -blocks.shape[2] % 4)).contiguous()

    def __str__(self) -> str:
        return f"{len(self.data)} x {self.inputs} {self.format} in groups of {self.group}"

    def dequantised(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        levels = unpack_nibbles(self.data[rows]) if self.format == "int4" else self.data[rows]
        levels = unshuffle(levels, PAIRS[self.format], self.adjacent) if self.adjacent else levels
        weight = Quantised(self.format, levels[:, : self.inputs], self.scales[rows], self.offsets[rows])
        return weight.dequantised(dtype)
