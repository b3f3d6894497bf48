"""W8A8 matmuls for block-scaled fp8, which run on the fp8 tensor cores: PyTorch's, and one in Triton.

Activations get a scale for each token and each 128 inputs, as the makers of such checkpoints intend.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.gpu.triton_fused import Fp8Rows, quantise_rows
from chiasm_core.compute.gpu.triton_matmul import Tile, capability
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, FP8_BLOCK


def quantise_blocks(x: Tensor) -> Fp8Rows:
    """x in fp8, with scales of [tokens, width / FP8_BLOCK]."""
    levels, scales = quantise_rows(x.view(-1, FP8_BLOCK))
    return Fp8Rows(levels.view(x.shape), scales.view(len(x), -1))


def has_block_scaled_mm(device: torch.device) -> bool:
    """cuBLAS has this matmul only for Hopper, and only since CUDA 12.9."""
    cuda = tuple(map(int, (torch.version.cuda or "13.0").split(".")))
    return capability(device)[0] == 9 and cuda >= (12, 9)


def block_scaled_mm(x: Tensor, weight: Packed) -> Tensor:
    """cuBLAS takes both operands' scales in column-major order, and tokens in multiples of four."""
    assert weight.block_scales is not None
    levels, scales = quantise_blocks(F.pad(x, (0, 0, 0, -len(x) % 4)) if len(x) % 4 else x)
    activations = scales.T.contiguous().T, F.ScalingType.BlockWise1x128
    weights = weight.block_scales.T, F.ScalingType.BlockWise128x128
    matrix = weight.data.view(FLOAT8).T
    return F.scaled_mm(levels, matrix, *activations, *weights, output_dtype=x.dtype)[: len(x)]


@triton.jit
def block_dot(
    given: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """fp8 [tokens, depth] by the weights' `row`s from input `start` on, with the weights' scales applied."""
    levels = tl.load(data + row[None, :] * INPUTS + start + tl.arange(0, given.shape[1])[:, None])
    return tl.dot(given, levels) * tl.load(scales + row * (INPUTS // GROUP) + start // GROUP)[None, :]


@triton.jit(do_not_specialize=["tokens"])
def block_matmul_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    source, row = tl.minimum(token, tokens - 1), tl.minimum(output, outputs - 1).to(tl.int64)
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        given = tl.load(x + source * INPUTS + start + tl.arange(0, BLOCK)[None, :])
        scale = tl.load(x_scales + source * (INPUTS // BLOCK) + start // BLOCK)
        total += block_dot(given, data, scales, row, start, INPUTS, BLOCK) * scale
    wanted = (token < tokens) & (output[None, :] < outputs)
    tl.store(out + token * outputs + output[None, :], total.to(out.dtype.element_ty), wanted)


def block_matmul(x: Tensor, weight: Packed, tile: Tile) -> Tensor:
    """For the cards that cuBLAS leaves out, such as the L4 and the RTX 4090."""
    tokens, outputs = len(x), len(weight.data)
    out = x.new_empty(tokens, outputs)
    block_matmul_kernel[triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs)](
        *(*quantise_blocks(x), weight.data.view(FLOAT8), weight.scales, out, tokens, outputs),
        *(weight.inputs, FP8_BLOCK, tile.tokens, tile.outputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
