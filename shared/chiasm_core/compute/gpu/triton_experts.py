"""Mixture-of-experts layers in Triton. Grids depend only on the token count, so CUDA graphs can capture them.

A pair is a token with one of its top k experts, and has the index token * top_k + choice.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.gpu.fp8_matmul import block_dot, quantise_blocks
from chiasm_core.compute.gpu.triton_matmul import Tile
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import FLOAT8

SCANNED = 1024  # pairs that `group_kernel` reads at a time
SMALLEST_TILE = 16  # that tl.dot accepts


@dataclass(frozen=True)
class Mixture:
    """One layer. Each weight stacks all the experts by rows."""

    gate_up: Tensor | Packed
    down: Tensor | Packed
    experts: int
    top_k: int
    scales: Tensor | None  # of the routing weights, by expert
    activation: tuple[float, float]  # as `Activation.sigmoid`
    renormalise: bool  # the softmax is over the chosen experts, and not over all

    @property
    def width(self) -> int:
        return inputs_of(self.gate_up)

    def __str__(self) -> str:
        def format_of(x: Tensor | Packed) -> str:
            return "unquantised" if isinstance(x, Tensor) else f"{x.format} in groups of {x.group}"

        formats = " and ".join(dict.fromkeys(map(format_of, (self.gate_up, self.down))))
        return f"{self.top_k} of {self.experts} experts of {self.width} x {inputs_of(self.down)}, {formats}"


def inputs_of(weight: Tensor | Packed) -> int:
    return weight.shape[1] if isinstance(weight, Tensor) else weight.inputs


@triton.jit
def route_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    choices: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    """Picks one token's top k experts, and gives them their routing weights."""
    token, expert, choice = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_TOP_K)
    left = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    left = tl.where(left > -1e38, left, -1e38)  # padding may be NaN, and must not pick an expert twice
    left = tl.where(expert < EXPERTS, left, -float("inf"))
    taken = tl.zeros((PADDED_TOP_K,), tl.int32)
    scores = tl.full((PADDED_TOP_K,), -float("inf"), tl.float32)
    for number in range(TOP_K):
        score = tl.max(left, 0)
        best = tl.min(tl.where(left == score, expert, PADDED_EXPERTS), 0)
        taken = tl.where(choice == number, best, taken)
        scores = tl.where(choice == number, score, scores)
        left = tl.where(expert == best, -float("inf"), left)
    powers = tl.exp(scores - tl.max(scores, 0))
    total = tl.sum(powers, 0)
    if not RENORMALISE:
        total += tl.sum(tl.exp(left - tl.max(scores, 0)), 0)
    weight = powers / total
    if scales is not None:
        weight *= tl.load(scales + taken)
    tl.store(choices + token * TOP_K + choice, taken, choice < TOP_K)
    tl.store(routing_weights + token * TOP_K + choice, weight, choice < TOP_K)


@triton.jit(do_not_specialize=["tokens"])
def group_kernel(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    """Lists the pairs of one expert in its row of `members`, which is [experts, tokens]."""
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * TOP_K, SCANNED):
        pair = start + tl.arange(0, SCANNED)
        mine = tl.load(choices + pair, pair < tokens * TOP_K, -1) == expert
        tl.store(members + expert * tokens + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def weight_tile(
    data: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantises [rows, DEPTH] weights from input `start` on. `row` is an int64 column."""
    column = start + tl.arange(0, DEPTH)[None, :]
    if FORMAT == "int4":
        BYTES: tl.constexpr = (INPUTS + 1) // 2
        pair = tl.multiple_of(start // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        both = tl.load(data + row * BYTES + pair, pair < BYTES, 0)
        tile = tl.interleave(both & 15, both >> 4)
    else:
        tile = tl.load(data + row * INPUTS + column, column < INPUTS, 0)
    if FORMAT is not None:
        if GROUP % DEPTH == 0 or GROUP == INPUTS:  # one scale serves a row of the tile
            group = row * (INPUTS // GROUP) + start // GROUP
        else:
            group = row * (INPUTS // GROUP) + tl.minimum(column, INPUTS - 1) // GROUP
        if FORMAT == "fp8":
            # Older GPUs have no float8. Its bits, shifted into a float16, give 1/256 of its value.
            bits = tile.to(tl.uint16)
            half = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True)
            tile = half.to(tl.float32) * (256 * tl.load(scales + group))
        else:
            tile = tile.to(tl.float32) * tl.load(scales + group) + tl.load(offsets + group)
    return tile


def weight_arguments(weight: Tensor | Packed, depth: int) -> tuple[Any, ...]:
    """The kernel's arguments from `data` to `DEPTH`. A tile stays within one scale group if it can."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, weight.shape[1], weight.shape[1], depth
    if weight.group < weight.inputs and math.gcd(weight.group, depth) >= SMALLEST_TILE:
        depth = math.gcd(weight.group, depth)
    return weight.data, weight.scales, weight.offsets, weight.format, weight.inputs, weight.group, depth


def default_tile(tokens: float, dtype: torch.dtype) -> Tile:
    """For so many tokens an expert. Few tokens are memory-bound, so they get many narrow tiles."""
    if tokens <= SMALLEST_TILE:
        return Tile(SMALLEST_TILE, 32, 256 // dtype.itemsize, 4, 3)
    return Tile(64, 64, 128 // dtype.itemsize, 4, 3)


@triton.jit(do_not_specialize=["tokens"])
def grouped_matmul_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    routing_weights: tl.tensor,
    tokens: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A grouped matmul. Each job is up to ROWS pairs of one expert, and `out` has a row for each pair.

    If GATED, x has a row for each token. Otherwise it has one for each pair, and routing weights apply.
    With `x_scales`, x is in fp8 with a scale for each DEPTH inputs, and is multiplied in fp8.
    """
    job, each = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    jobs = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(jobs, 0) <= job
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:  # the grid is sized for the worst case
        return
    member = (job - tl.sum(tl.where(earlier, jobs, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
    live = member < tl.load(counts + expert)
    pair = tl.load(members + expert * tokens + member, live, 0).to(tl.int64)
    source = pair // TOP_K if GATED else pair
    output = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + tl.minimum(output, OUTPUTS - 1)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        if x_scales is not None:
            given = tl.load(x + source * INPUTS + column)
            scale = tl.load(x_scales + source * (INPUTS // DEPTH) + start // DEPTH)
            total += block_dot(given, data, scales, row, start, INPUTS, GROUP) * scale
            if GATED:
                up += block_dot(given, data, scales, row + OUTPUTS, start, INPUTS, GROUP) * scale
        else:
            given = tl.load(x + source * INPUTS + column, live & (column < INPUTS), 0.0)
            weights = weight_tile(data, scales, offsets, row[:, None], start, FORMAT, INPUTS, GROUP, DEPTH)
            total = tl.dot(given, weights.to(given.dtype).T, total, input_precision="ieee")
            if GATED:
                weights = weight_tile(
                    data, scales, offsets, row[:, None] + OUTPUTS, start, FORMAT, INPUTS, GROUP, DEPTH
                )
                up = tl.dot(given, weights.to(given.dtype).T, up, input_precision="ieee")
    if GATED:
        total *= tl.sigmoid(total * (LINEAR + CUBIC * total * total)) * up
    else:
        total *= tl.load(routing_weights + pair)
    target = out + pair * OUTPUTS + output[None, :]
    tl.store(target, total.to(out.dtype.element_ty), live & (output[None, :] < OUTPUTS))


def route(logits: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns each pair's expert, each expert's pairs, their count, and each pair's routing weight."""
    (tokens, experts), top_k = logits.shape, mixture.top_k
    choices = logits.new_empty(tokens * top_k, dtype=torch.int32)
    routing_weights = logits.new_empty(tokens * top_k, dtype=torch.float32)
    sizes = experts, top_k, triton.next_power_of_2(experts), triton.next_power_of_2(top_k)
    route_kernel[(tokens,)](
        logits, mixture.scales, choices, routing_weights, *sizes, mixture.renormalise, num_warps=1
    )
    members, counts = choices.new_empty(experts, tokens), choices.new_empty(experts)
    group_kernel[(experts,)](choices, members, counts, tokens, top_k, SCANNED)
    return choices, members, counts, routing_weights


def mix(x: Tensor, logits: Tensor, mixture: Mixture, tile: Tile, w8a8: bool = False) -> Tensor:
    """The experts' output. `w8a8` needs fp8 weights, and a tile of FP8_BLOCK inputs."""
    (tokens, width), experts, top_k = x.shape, mixture.experts, mixture.top_k
    routes, pairs = route(logits, mixture)[1:], tokens * top_k
    most_jobs = min(pairs, pairs // tile.tokens + experts)
    constants = *map(float, mixture.activation), experts, triton.next_power_of_2(experts), top_k

    def grouped_matmul(given: Tensor, weight: Tensor | Packed, outputs: int, gated: bool) -> Tensor:
        out, (data, *layout) = x.new_empty(pairs, outputs), weight_arguments(weight, tile.inputs)
        grouped_matmul_kernel[(triton.cdiv(outputs, tile.outputs), most_jobs)](
            *(quantise_blocks(given) if w8a8 else (given, None)),
            *(out, *routes, tokens, data.view(FLOAT8) if w8a8 else data, *layout),
            *(outputs, gated, *constants, tile.tokens, tile.outputs),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    inner = grouped_matmul(x, mixture.gate_up, inputs_of(mixture.down), gated=True)
    return grouped_matmul(inner, mixture.down, width, gated=False).view(tokens, top_k, width).sum(1)
