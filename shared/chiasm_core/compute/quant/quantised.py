"""A matrix of 8-bit or 4-bit levels, with a scale and an offset for each group of a row."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm_core.checkpoint.compression import Format

GROUP = 64  # inputs that share a scale in int4. Wider formats have one scale to a row.
SYMMETRIC_ZERO = {"int4": 8, "int8": 128, "fp8": 0}  # the zero point of symmetric weights
INT8_ZERO = SYMMETRIC_ZERO["int8"]
FLOAT8 = torch.float8_e4m3fn
FLOAT8_MOST = 448
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Quantised:
    """levels * scales + offsets. It has the few methods of a tensor that loading needs."""

    format: Format
    levels: Tensor  # uint8 [outputs, inputs]: from 0 to 255, from 0 to 15, or a float8's bits
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.levels.shape

    @property
    def group(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def is_int8_by_rows(self) -> bool:
        """Whether it is as `quantise` makes int8: symmetric, with one scale to a row."""
        by_rows = self.format == "int8" and self.scales.shape[1] == 1
        return by_rows and torch.equal(self.offsets, -INT8_ZERO * self.scales)

    @property
    def bytes(self) -> Tensor:
        """The levels, two to a byte in int4, of which the first is the low half."""
        return self.levels[:, ::2] | self.levels[:, 1::2] << 4 if self.format == "int4" else self.levels

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        levels = self.levels.view(FLOAT8) if self.format == "fp8" else self.levels
        groups: Tensor = levels.float().unflatten(1, (-1, self.group))
        return groups.mul_(self.scales[..., None]).add_(self.offsets[..., None]).flatten(1).to(dtype)

    def narrow(self, axis: int, start: int, length: int) -> "Quantised":
        """A cut through a group makes the groups smaller, and changes no weight."""
        pair = [self.scales, self.offsets]
        if axis == 0:
            pair = [part[start : start + length] for part in pair]
        elif self.group < self.shape[1]:
            group = math.gcd(self.group, start, length)
            groups = torch.arange(start, start + length, group) // self.group
            pair = [part[:, groups] for part in pair]
        return Quantised(self.format, self.levels.narrow(axis, start, length), *pair)


Matrix = Tensor | Quantised


def nibbles(data: Tensor) -> Tensor:
    """Undoes `Quantised.bytes`."""
    return torch.stack([data & 15, data >> 4], -1).flatten(1)


def group_size(format: Format, inputs: int, wanted: int | None) -> int:
    return math.gcd(inputs, wanted or (GROUP if format == "int4" else inputs))


def bytes_per_weight(format: Format, inputs: int, group: int | None = None) -> float:
    """What `quantise` makes of one, with its part of the scales and offsets."""
    return (0.5 if format == "int4" else 1) + 8 / group_size(format, inputs, group)


def quantise(weight: Tensor, format: Format, device: torch.device, group: int | None = None) -> Matrix:
    """Rounds each weight to the nearest level. Rows that do not fill 32-bit words stay as they are."""
    if weight.shape[1] % 8:
        return weight
    groups = weight.unflatten(1, (-1, group_size(format, weight.shape[1], group)))
    floats = (rows.to(device).contiguous().float() for rows in groups.split(ROWS_AT_ONCE))
    return stacked([rounded(rows, format) for rows in floats])


def rounded(groups: Tensor, format: Format) -> Quantised:
    """`groups` is [outputs, groups, inputs of a group]."""
    tiny = torch.finfo().tiny
    if format == "int4":
        offsets = groups.amin(2)
        scales = ((groups.amax(2) - offsets) / 15).clamp(min=tiny)
        levels = ((groups - offsets[..., None]) / scales[..., None]).round_().flatten(1)
        return Quantised(format, levels.byte(), scales, offsets)
    scales = (groups.abs().amax(2) / (127 if format == "int8" else FLOAT8_MOST)).clamp(min=tiny)
    levels = (groups / scales[..., None]).flatten(1)
    if format == "int8":
        return Quantised(format, levels.round_().add_(INT8_ZERO).byte(), scales, -INT8_ZERO * scales)
    return Quantised(format, levels.to(FLOAT8).view(torch.uint8), scales, 0 * scales)


def stacked(parts: list[Matrix]) -> Matrix:
    """One above the other. Parts that are quantised in different ways are widened."""
    if len(parts) == 1:
        return parts[0]
    narrow = [part for part in parts if isinstance(part, Quantised)]
    if len(narrow) == len(parts) and len({(part.format, part.group) for part in narrow}) == 1:
        columns = zip(*((part.levels, part.scales, part.offsets) for part in narrow), strict=True)
        return Quantised(narrow[0].format, *map(torch.cat, columns))
    return torch.cat([part.widened().cpu() if isinstance(part, Quantised) else part for part in parts])
