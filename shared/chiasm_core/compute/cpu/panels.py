"""Packs weight matrices into the panels that the C kernels read. kernels.h describes the layout."""

import ctypes
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.cpu.memory import Slabs
from chiasm_core.compute.quant.quantised import SYMMETRIC_ZERO, Quantised

FORMATS = [
    *(torch.float32, torch.bfloat16, torch.float16, "int8", "int4", "fp8"),
    *("paired", "integer", "grouped int8", "grouped int4"),
]
SMALLEST_GROUP = 32  # the integer kernels take groups that are multiples of this
SLABS = Slabs()


def pack(weight: Tensor, lanes: int, gated: bool = False) -> Tensor:
    """[outputs, inputs] → [panels, inputs, 2 * lanes]."""
    inputs = weight.shape[1]
    if gated:
        halves = torch.stack([padded(part, lanes).view(-1, lanes, inputs) for part in weight.chunk(2)], 1)
    else:
        halves = padded(weight, 2 * lanes).view(-1, 2, lanes, inputs)
    # bfloat16 interleaves the halves, so that a shift and a mask convert them to float32.
    ordered = halves.permute(0, 3, 2, 1) if weight.dtype == torch.bfloat16 else halves.permute(0, 3, 1, 2)
    return SLABS.empty(ordered.shape, ordered.dtype).copy_(ordered).view(-1, inputs, 2 * lanes)


def in_pieces(weight: Tensor, kernels: ctypes.CDLL, zero: int = 0) -> Tensor:
    """Rows as int32 words of adjacent inputs, padded to whole pieces (see low_precision_linear.c)."""
    spare = -weight.shape[1] % (4 * kernels.piece_words() // weight.itemsize)
    return (F.pad(weight, (0, spare), value=zero) if spare else weight).contiguous().view(torch.int32)


def pack_paired(weight: Tensor, kernels: ctypes.CDLL, gated: bool) -> Tensor:
    """The panels for a matmul in bfloat16."""
    return pack(in_pieces(weight.bfloat16(), kernels), kernels.lanes(), gated)


def pack_quantised(weight: Quantised, lanes: int, gated: bool) -> tuple[Tensor, Tensor]:
    """The panels of a weight that is dequantised as it is read, and its scales and offsets."""
    words = weight.bytes.clone(memory_format=torch.contiguous_format).view(torch.int32)
    scales = weight.scales * 2.0**120 if weight.format == "fp8" else weight.scales
    return pack(words, lanes, gated), pack(torch.stack([scales, weight.offsets], 2).flatten(1), lanes, gated)


def pack_integers(weight: Quantised, kernels: ctypes.CDLL, gated: bool) -> tuple[Tensor, Tensor]:
    """The panels and scales for a matmul in int8."""
    zero = kernels.int8_zero_point()
    words = in_pieces(weight.levels ^ (SYMMETRIC_ZERO["int8"] - zero), kernels, zero)
    return pack(words, kernels.lanes(), gated), pack(weight.scales, kernels.lanes(), gated)


def fits_grouped_kernels(weight: Quantised) -> bool:
    return weight.format != "fp8" and (weight.group % SMALLEST_GROUP == 0 or weight.group == weight.shape[1])


def pack_grouped(weight: Quantised, kernels: ctypes.CDLL, gated: bool) -> tuple[Tensor, Tensor, int]:
    """The panels, the scales and offsets, and the group size for grouped_linear.c."""
    offsets = weight.offsets
    if weight.format == "int4":
        quads = in_pieces(weight.levels, kernels)
        words, inputs = quads[:, ::2] | quads[:, 1::2] << 4, 4 * quads.shape[1]
    else:  # the kernels take 8-bit levels as signed
        words = in_pieces(weight.levels ^ (SYMMETRIC_ZERO["int8"] - kernels.int8_zero_point()), kernels)
        offsets, inputs = offsets + SYMMETRIC_ZERO["int8"] * weight.scales, 4 * words.shape[1]
    group = inputs if weight.group == weight.shape[1] else weight.group
    scales = torch.stack([weight.scales, offsets], 2).flatten(1)
    scales = F.pad(scales, (0, 2 * math.ceil(inputs / group) - scales.shape[1]))  # for the padding's inputs
    return pack(words, kernels.lanes(), gated), pack(scales, kernels.lanes(), gated), group


def integer_rows(panels: Tensor, scales: Tensor, kernels: ctypes.CDLL, indices: Tensor) -> Tensor:
    """Dequantises rows of the original matrix from the result of `pack_integers`."""
    levels: Tensor = packed_rows(panels, indices).view(torch.uint8) ^ kernels.int8_zero_point()
    return levels.view(torch.int8) * packed_rows(scales, indices)


def packed_rows(panels: Tensor, indices: Tensor) -> Tensor:
    """Reads rows of the original matrix back from the result of `pack` or `pack_paired`."""
    panel = panels.shape[2]
    column, lanes = indices % panel, panel // 2
    if panels.dtype == torch.bfloat16:
        column = column % lanes * 2 + column // lanes
    rows = panels[indices // panel, :, column]
    return rows.contiguous().view(torch.bfloat16) if panels.dtype == torch.int32 else rows


def padded(weight: Tensor, multiple: int) -> Tensor:
    spare = -len(weight) % multiple
    return F.pad(weight, (0, 0, 0, spare)) if spare else weight.contiguous()
