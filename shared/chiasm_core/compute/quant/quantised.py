"""Quantised weight matrices in int8, int4 or fp8, and round-to-nearest quantisation."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.checkpoint.compression import Format

GROUP = 64  # inputs that share a scale under --quantization int4. int8 and fp8 have a scale per channel.
SYMMETRIC_ZERO = {"int4": 8, "int8": 128, "fp8": 0}  # the zero point of symmetric weights
FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448
FP8_BLOCK = 128  # the outputs and inputs that share a scale in block-scaled fp8, as Qwen publishes it
ROWS_AT_ONCE = 2 * FP8_BLOCK


@dataclass(frozen=True)
class Quantised:
    """A matrix of levels * scales + offsets. It has the few methods of a tensor that loading needs."""

    format: Format
    levels: Tensor  # uint8 [outputs, inputs]: from 0 to 255, from 0 to 15, or a float8's bits
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor  # like the scales. Each is -scale * zero point.

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def is_per_channel_int8(self) -> bool:
        """Whether this is symmetric int8 with one scale per output, as the integer kernels need."""
        per_channel = self.format == "int8" and self.scales.shape[1] == 1
        return per_channel and torch.equal(self.offsets, -SYMMETRIC_ZERO["int8"] * self.scales)

    @property
    def bytes(self) -> Tensor:
        """The levels, two to a byte in int4 with the first in the low half."""
        return pack_nibbles(self.levels) if self.format == "int4" else self.levels

    def dequantised(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels = self.levels.view(FLOAT8) if self.format == "fp8" else self.levels
        groups: Tensor = levels.float().unflatten(1, (-1, self.group))
        return groups.mul_(self.scales[..., None]).add_(self.offsets[..., None]).flatten(1).to(dtype)

    def narrow(self, axis: int, start: int, length: int) -> "Quantised":
        """As `Tensor.narrow`. A slice through a scale group shrinks the groups, and changes no weight."""
        pair = [self.scales, self.offsets]
        if axis == 0:
            pair = [part[start : start + length] for part in pair]
        elif self.group < self.shape[1]:
            group = math.gcd(self.group, start, length)
            groups = torch.arange(start, start + length, group) // self.group
            pair = [part[:, groups] for part in pair]
        return Quantised(self.format, self.levels.narrow(axis, start, length), *pair)


Matrix = Tensor | Quantised


def pack_nibbles(levels: Tensor) -> Tensor:
    return levels[:, ::2] | levels[:, 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(1)


def group_size(format: Format, inputs: int, wanted: int | None) -> int:
    return math.gcd(inputs, wanted or (GROUP if format == "int4" else inputs))


def bytes_per_weight(format: Format, inputs: int, group: int | None = None) -> float:
    """The memory of one weight after `quantise`, with its share of the scales and offsets."""
    return (0.5 if format == "int4" else 1) + 8 / group_size(format, inputs, group)


def quantise(weight: Tensor, format: Format, device: torch.device, group: int | None = None) -> Matrix:
    """Rounds each weight to the nearest level. A matrix whose rows do not fill int32s stays unquantised."""
    if weight.shape[1] % 8:
        return weight
    groups = weight.unflatten(1, (-1, group_size(format, weight.shape[1], group)))
    floats = (rows.to(device).contiguous().float() for rows in groups.split(ROWS_AT_ONCE))
    return stacked([quantise_groups(rows, format) for rows in floats])


def quantise_groups(groups: Tensor, format: Format) -> Quantised:
    """Quantises [outputs, groups, group size]: int4 asymmetrically, and int8 and fp8 symmetrically."""
    tiny = torch.finfo().tiny
    if format == "int4":
        offsets = groups.amin(2)
        scales = ((groups.amax(2) - offsets) / 15).clamp(min=tiny)
        levels = ((groups - offsets[..., None]) / scales[..., None]).round_().flatten(1)
        return Quantised(format, levels.byte(), scales, offsets)
    peaks = groups.abs().amax(2)
    if format == "fp8" and groups.shape[2] == FP8_BLOCK and peaks.shape[1] > 1:  # square blocks, as published
        blocks = F.pad(peaks, (0, 0, 0, -len(peaks) % FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        peaks = blocks.amax(1, keepdim=True).expand_as(blocks).flatten(0, 1)[: len(peaks)]
    scales = (peaks / (127 if format == "int8" else FLOAT8_MAX)).clamp(min=tiny)
    levels = (groups / scales[..., None]).flatten(1)
    zero = SYMMETRIC_ZERO[format]
    levels = levels.round_().add_(zero).byte() if format == "int8" else levels.to(FLOAT8).view(torch.uint8)
    return Quantised(format, levels, scales, -zero * scales)


def stacked(parts: list[Matrix]) -> Matrix:
    """Concatenates matrices by rows. If they are quantised in different ways, all are dequantised."""
    if len(parts) == 1:
        return parts[0]
    quantised = [part for part in parts if isinstance(part, Quantised)]
    if len(quantised) == len(parts) and len({(part.format, part.group) for part in quantised}) == 1:
        columns = zip(*((part.levels, part.scales, part.offsets) for part in quantised), strict=True)
        return Quantised(quantised[0].format, *map(torch.cat, columns))
    return torch.cat([part.dequantised().cpu() if isinstance(part, Quantised) else part for part in parts])
