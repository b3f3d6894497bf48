"""Reads one linear layer of a quantised checkpoint from its tensors: GPTQ, AWQ, fp8 or compressed-tensors.

A layer is quantised if it has scales. So no config's list of ignored modules is needed, however spelt.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm_core.checkpoint.compression import Compression, Format
from chiasm_core.compute.quant.quantised import FLOAT8, SYMMETRIC_ZERO, Quantised, unpack_nibbles
from chiasm_core.errors import SetupError

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in an int32, from its lowest bits
PACKED = ("qweight", "weight_packed")  # the large tensors of int32s, which take a CPU minutes to unpack


def unpack(words: Tensor, format: Format) -> Tensor:
    """Rows of int32 → rows of uint8 levels. The first level of an int32 is in its lowest bits."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return unpack_nibbles(data) if format == "int4" else data


def from_blocks(
    format: Format, levels: Tensor, scales: Tensor, zero_points: Tensor | int, block: tuple[int, int] | None
) -> Quantised:
    """(levels - zero_points) * scales, with a scale for the tensor or for each channel, group or block.

    If the scales fit the config's `block`, the last blocks may be partial. Otherwise they must divide evenly.
    """
    scales, (outputs, inputs) = as_matrix(scales).float(), levels.shape
    if not block or scales.shape != (math.ceil(outputs / block[0]), math.ceil(inputs / block[1])):
        if outputs % len(scales) or inputs % scales.shape[1]:
            raise ValueError("the scales do not cover the weights")
        block = outputs // len(scales), inputs // scales.shape[1]
    rows, columns = block
    group = math.gcd(columns, inputs) if columns < inputs else inputs
    at = torch.arange(outputs)[:, None] // rows, torch.arange(0, inputs, group) // columns
    scales, offsets = (part[at].to(levels.device) for part in (scales, -scales * zero_points))
    return Quantised(format, levels.contiguous(), scales, offsets)


def as_matrix(scales: Tensor) -> Tensor:
    """A scalar is for the whole tensor, and a vector has one value for each output channel."""
    return scales if scales.dim() > 1 else scales.view(-1, 1)


def read_gptq(parts: dict[str, Tensor], compression: Compression) -> Quantised:
    """`qweight` is [inputs, outputs], packed along the inputs. `qzeros` is packed along the outputs."""
    scales, zeros, block = parts["scales"].T, parts["qzeros"], compression.block
    widths: dict[int, Format] = {8: "int4", 4: "int8"}  # `dynamic` may give each layer its own
    format = widths[len(scales) // zeros.shape[1]]
    levels, middle = unpack(parts["qweight"].T, format), SYMMETRIC_ZERO[format]
    if (groups := parts.get("g_idx")) is not None:
        block = 1, int((groups == 0).sum())
        if not torch.equal(groups.long(), torch.arange(levels.shape[1]) // block[1]):
            raise ValueError("g_idx is out of order, as with desc_act, which is not supported")
    # Symmetric checkpoints store 7 or 8 whatever their checkpoint_format, so that is ignored, as in vLLM.
    if compression.symmetric or (unpack(zeros, format) == middle).all():
        return from_blocks(format, levels, scales, middle, block)
    if compression.zeros_minus_one:  # GPTQModel subtracts from whole int32s, so a zero point of 0 borrowed
        zeros = zeros + (0x11111111 if format == "int4" else 0x01010101)
    return from_blocks(format, levels, scales, unpack(zeros, format).T, block)


def read_awq(parts: dict[str, Tensor], compression: Compression) -> Quantised:
    """In the GEMM layout, `qweight` is [inputs, outputs / 8] and `qzeros` is [groups, outputs / 8]."""
    levels, zeros = (
        unpack(parts[name], "int4").unflatten(1, (-1, 8)).permute(1, 2, 0)[:, AWQ_ORDER].flatten(0, 1)
        for name in ("qweight", "qzeros")
    )
    return from_blocks("int4", levels, parts["scales"].T, zeros, compression.block)


def read_fp8(parts: dict[str, Tensor], compression: Compression) -> Quantised:
    """transformers names the scales `weight_scale_inv`, and vLLM `weight_scale` too. Both multiply."""
    if parts["weight"].dtype != FLOAT8:
        raise ValueError("the weights are not float8_e4m3fn")
    [scales] = (part for name, part in parts.items() if name.startswith("weight_scale"))
    return from_blocks("fp8", parts["weight"].view(torch.uint8), scales, 0, compression.block)


def read_compressed_tensors(parts: dict[str, Tensor], compression: Compression) -> Quantised:
    """Its integers are signed, but packed ones are stored with the middle level added."""
    if "weight_packed" in parts:
        words, (outputs, inputs) = parts["weight_packed"], parts["weight_shape"].tolist()
        widths: dict[int, Format] = {math.ceil(inputs / 4): "int8", math.ceil(inputs / 8): "int4"}
        format = widths[words.shape[1]]
        levels = unpack(words, format)[:, :inputs]
    else:
        formats: dict[torch.dtype, Format] = {torch.int8: "int8", FLOAT8: "fp8"}
        format, outputs = formats[parts["weight"].dtype], len(parts["weight"])
        levels = parts["weight"].view(torch.uint8) ^ SYMMETRIC_ZERO[format]
    zeros: Tensor | int = SYMMETRIC_ZERO[format]
    if (stored := parts.get("weight_zero_point")) is None:
        if compression.symmetric is False:
            raise ValueError("the config says asymmetric, but there is no weight_zero_point")
    elif stored.dtype == torch.int32:  # packed along the outputs
        zeros = unpack(stored.T, format)[:, :outputs].T
    else:
        zeros = as_matrix(stored).float() + zeros
    return from_blocks(format, levels, parts["weight_scale"], zeros, compression.block)


@dataclass(frozen=True)
class Reader:
    read: Callable[[dict[str, Tensor], Compression], Quantised]
    scales: tuple[str, ...]  # the names that a layer's scales may have
    others: tuple[
        str, ...
    ]  # of its other tensors. Activations are not quantised, so their scales are dropped.


# By quant_method, as are the parsers of quantization_config in checkpoint/compression.py.
READERS = {
    "gptq": Reader(read_gptq, ("scales",), ("qweight", "qzeros", "g_idx")),
    "awq": Reader(read_awq, ("scales",), ("qweight", "qzeros")),
    "fp8": Reader(
        read_fp8, ("weight_scale_inv", "weight_scale"), ("weight", "activation_scale", "input_scale")
    ),
    "compressed-tensors": Reader(
        read_compressed_tensors,
        ("weight_scale",),
        ("weight", "weight_packed", "weight_shape", "weight_zero_point", "input_scale", "input_zero_point"),
    ),
}


def read_layer(
    name: str, parts: dict[str, Tensor], compression: Compression, device: torch.device | None = None
) -> Quantised:
    """Packed integers are unpacked on `device`, and stay there."""
    parts = {key: part.to(device) if key in PACKED else part for key, part in parts.items()}
    try:
        return READERS[compression.method].read(parts, compression)
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        found = ", ".join(f"{key} {tuple(part.shape)} {part.dtype}" for key, part in parts.items())
        raise SetupError(
            f"The tensors of {name} do not make a quantised layer: {found} ({error})."
        ) from error
