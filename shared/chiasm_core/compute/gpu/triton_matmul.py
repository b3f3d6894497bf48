"""Weight-only quantised matmul in Triton. Weights are dequantised in registers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8, SYMMETRIC_ZERO

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
AND_OR, NOT_AND_OR = tl.constexpr("0xEA"), tl.constexpr("0xAE")  # a & b | c and ~a & b | c, as truth tables
SUMMED = 1024  # elements that one program of `sum_kernel` adds up


@dataclass(frozen=True)
class Tile:
    """One program's block sizes and launch options. With one token it uses no tensor cores."""

    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


@triton.jit
def floats_of(
    pairs: tl.tensor, MASK: tl.constexpr, TABLE: tl.constexpr, ADJACENT: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, words, pairs] → [rows, levels]: each masked 16-bit half as the float 2^mantissa + level."""
    ROWS: tl.constexpr = pairs.shape[0]
    WORDS: tl.constexpr = pairs.shape[1]
    PAIRS: tl.constexpr = pairs.shape[2]
    MANTISSA: tl.constexpr = dtype.fp_mantissa_width
    mask = tl.full(pairs.shape, MASK * 0x10001, tl.int32)
    powers = tl.full(pairs.shape, ((dtype.exponent_bias + MANTISSA) << MANTISSA) * 0x10001, tl.int32)
    if INTERPRETED:
        both = (pairs if TABLE == AND_OR else pairs ^ -1) & mask | powers
        low, high = both.to(tl.int16), (both >> 16).to(tl.int16)
    else:  # the same as one lop3 instruction, where the compiler would emit several
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 both; lop3.b32 both, $2, $3, $4, " + TABLE + "; mov.b32 {$0, $1}, both; }",
            "=h,=h,r,r,r",
            [pairs, mask, powers],
            (tl.int16, tl.int16),
            True,
            1,
        )
    bits = tl.join(low, high).reshape(ROWS, WORDS // 4, 4, PAIRS // ADJACENT, 2 * ADJACENT)
    return bits.permute(0, 1, 3, 2, 4).reshape(ROWS, 2 * PAIRS * WORDS).to(dtype, bitcast=True)


@triton.jit
def integer_levels(
    words: tl.tensor, ADJACENT: tl.constexpr, MIDDLE: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Shuffled int32s → their levels less MIDDLE, by bit tricks, since int-to-float casts are too slow."""
    narrow: tl.constexpr = dtype if dtype.is_bf16() else tl.float16
    pairs = tl.join(words, words >> 8)
    if MIDDLE == 8:
        pairs = tl.join(pairs, pairs >> 4).reshape(words.shape[0], words.shape[1], 4)
    if MIDDLE >> narrow.fp_mantissa_width:  # the top bit does not fit the mantissa, so it joins the bias
        bias = floats_of(pairs, 128, NOT_AND_OR, ADJACENT, narrow)
        levels = floats_of(pairs, 127, AND_OR, ADJACENT, narrow) - bias
    else:
        bias = tl.full([], (1 << narrow.fp_mantissa_width) + MIDDLE, narrow)
        levels = floats_of(pairs, 2 * MIDDLE - 1, AND_OR, ADJACENT, narrow) - bias
    return levels.to(dtype)


@triton.jit
def read_levels(
    data: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    ADJACENT: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Loads [rows, DEPTH] levels less the symmetric zero point, which any dtype holds exactly."""
    PACKED: tl.constexpr = 8 if FORMAT == "int4" else 4 if FORMAT == "int8" else 1  # levels in an element
    LENGTH: tl.constexpr = INPUTS if PACKED == 1 else (INPUTS + 4 * PACKED - 1) // (4 * PACKED) * 4
    COUNT: tl.constexpr = DEPTH // PACKED
    at = tl.arange(0, COUNT)[None, :] + step * COUNT
    if LENGTH % COUNT:
        stored = tl.load(data + row * LENGTH + at, at < LENGTH, 0.0)
    else:
        stored = tl.load(data + row * LENGTH + at)
    if PACKED > 1:
        levels = integer_levels(stored, ADJACENT, 8 if FORMAT == "int4" else 128, dtype)
    elif stored.dtype.is_fp8():
        levels = stored.to(tl.float32).to(dtype)  # straight to bfloat16 takes a slower instruction
    else:  # older GPUs have no float8. Its bits, shifted into a float16, give 1/256 of its value.
        bits = stored.to(tl.uint16)
        levels = (((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256).to(dtype)
    return levels


@triton.jit
def scaled(
    levels: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    MIDDLE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Applies scales and offsets to `levels`. Each RUN of inputs lies within one scale group."""
    ROWS: tl.constexpr = levels.shape[0]
    DEPTH: tl.constexpr = levels.shape[1]
    dtype: tl.constexpr = tl.float32 if levels.dtype.is_fp16() else levels.dtype  # a scale may be tiny
    first = tl.minimum(tl.arange(0, DEPTH // RUN)[None, :] * RUN + step * DEPTH, INPUTS - 1)
    group = row * (INPUTS // GROUP) + first // GROUP
    scale = tl.load(scales + group)
    weights = levels.to(dtype).reshape(ROWS, DEPTH // RUN, RUN) * scale.to(dtype)[:, :, None]
    if offsets is not None:
        weights += (tl.load(offsets + group) + MIDDLE * scale).to(dtype)[:, :, None]
    return weights.reshape(ROWS, DEPTH).to(levels.dtype)


@triton.jit(do_not_specialize=["tokens", "steps"])
def matmul_kernel(
    x: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    steps: tl.tensor,
    FORMAT: tl.constexpr,
    ADJACENT: tl.constexpr,
    MIDDLE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One split-K part, of `steps` tiles of inputs, into `out`, which is [splits, tokens, outputs].

    It computes W x', since tensor cores take their left operand from registers and allow a narrow right one.
    """
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    row, split = tl.minimum(output, outputs - 1).to(tl.int64), tl.program_id(2)
    SCALES_LAST: tl.constexpr = offsets is None and GROUP == INPUTS
    dtype: tl.constexpr = tl.float32 if TOKENS == 1 else x.dtype.element_ty
    total = tl.zeros((ROWS, DEPTH if TOKENS == 1 else TOKENS), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, (INPUTS + DEPTH - 1) // DEPTH)):
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        given = tl.load(
            x + token[:, None] * INPUTS + column, (token[:, None] < tokens) & (column < INPUTS), 0.0
        )
        weights = read_levels(data, row, step, FORMAT, ADJACENT, INPUTS, DEPTH, dtype)
        if not SCALES_LAST:
            weights = scaled(weights, scales, offsets, row, step, MIDDLE, INPUTS, GROUP, RUN)
        if TOKENS == 1:
            total += weights * given.to(tl.float32)
        else:
            total = tl.dot(weights, given.T, total, input_precision="ieee")
    result = tl.sum(total, 1)[:, None] if TOKENS == 1 else total
    if SCALES_LAST:
        result *= tl.load(scales + row)
    target = out + (split * tokens + token[None, :]) * outputs + output
    tl.store(target, result.to(out.dtype.element_ty), (token[None, :] < tokens) & (output < outputs))


@triton.jit(do_not_specialize=["size"])
def sum_kernel(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, COUNT: tl.constexpr
) -> None:
    at = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    shares = tl.load(parts + tl.arange(0, SPLITS)[:, None] * size + at[None, :], at[None, :] < size, 0.0)
    tl.store(out + at, tl.sum(shares, 0).to(out.dtype.element_ty), at < size)


def matmul(x: Tensor, weight: Packed, tile: Tile, splits: int = 1) -> Tensor:
    """[tokens, inputs] → [tokens, outputs]. `splits` is the split-K factor, a power of two."""
    tokens, outputs = len(x), len(weight.data)
    out = x.new_empty(tokens, outputs)
    parts = out if splits == 1 else x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    grid = triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs), splits
    matmul_kernel[grid](
        *(x, parts, *stored(weight), tokens, outputs, triton.cdiv(weight.inputs, splits * tile.inputs)),
        *layout(weight, tile.inputs),
        *(tile.tokens, tile.outputs, tile.inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        sum_kernel[(triton.cdiv(out.numel(), SUMMED),)](parts, out, out.numel(), splits, SUMMED)
    return out


@triton.jit
def dequantise_kernel(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outputs: tl.tensor,
    FORMAT: tl.constexpr,
    ADJACENT: tl.constexpr,
    MIDDLE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    step, output = tl.program_id(1), (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    row, column = tl.minimum(output, outputs - 1), step * DEPTH + tl.arange(0, DEPTH)[None, :]
    levels = read_levels(data, row, step, FORMAT, ADJACENT, INPUTS, DEPTH, out.dtype.element_ty)
    weights = scaled(levels, scales, offsets, row, step, MIDDLE, INPUTS, GROUP, RUN)
    tl.store(out + output * INPUTS + column, weights, (output < outputs) & (column < INPUTS))


def dequantised(weight: Packed, dtype: torch.dtype) -> Tensor:
    """Dequantises the whole matrix for cuBLAS, which is faster when the batch is large."""
    outputs, rows, depth = len(weight.data), 16, 512
    out = weight.data.new_empty(outputs, weight.inputs, dtype=dtype)
    dequantise_kernel[triton.cdiv(outputs, rows), triton.cdiv(weight.inputs, depth)](
        out, *stored(weight), outputs, *layout(weight, depth), rows, depth
    )
    return out


def layout(weight: Packed, depth: int) -> tuple[Any, ...]:
    """The kernels' arguments from FORMAT to RUN."""
    run = math.gcd(weight.group, depth) if weight.group < weight.inputs else depth
    return weight.format, weight.adjacent, SYMMETRIC_ZERO[weight.format], weight.inputs, weight.group, run


def stored(weight: Packed) -> tuple[Any, ...]:
    native = weight.format == "fp8" and converts_float8(weight.data.device)
    data = weight.data.view(FLOAT8 if native else torch.int32 if weight.adjacent else torch.uint8)
    return data, weight.scales, None if weight.symmetric else weight.offsets


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)


def converts_float8(device: torch.device) -> bool:
    return capability(device) >= (8, 9)


def multiplies_float8(backend: Backend) -> bool:
    return backend.dtype == torch.bfloat16 and converts_float8(backend.device)


def adjacent_pairs(device: torch.device) -> int:
    """Triton's register layout of a dot's left operand. Any other sends weights through shared memory."""
    return 1 if capability(device)[0] == 9 else 2
