"""LoRA as two gathered matmuls: each token reads only the slot that its adapter id names.

A program handles a block of tokens, and loops over the distinct ids in it. The ids stay on the device, so one
CUDA graph serves every mix of adapters, and a block of base-model tokens reads no adapter at all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

DECODE_TOKENS = 128  # a batch up to this size is split over its inputs too, to occupy the GPU
SPLIT_INPUTS = 256
INPUTS_BLOCK = 64
OUTPUTS_BLOCK = 128
NO_SLOT = tl.constexpr(2**30)


@triton.jit
def next_slot(ids: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(ids > after, ids, NO_SLOT), 0)


@triton.jit(do_not_specialize=["tokens"])
def shrink_kernel(
    x: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    adapter_ids: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """low[split] = x A', over the SPAN inputs of one split."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    rank, split = tl.program_id(1) * RANKS_BLOCK + tl.arange(0, RANKS_BLOCK), tl.program_id(2)
    ids = tl.load(adapter_ids + token, token < tokens, 0)
    slot = next_slot(ids, 0)
    while slot < NO_SLOT:
        mine = (ids == slot)[:, None]
        weights = a + ((slot - 1).to(tl.int64) * RANKS + rank[None, :]) * INPUTS
        sums = tl.zeros((TOKENS, RANKS_BLOCK), tl.float32)
        for start in range(0, SPAN, DEPTH):
            column = split * SPAN + start + tl.arange(0, DEPTH)
            rows = tl.load(
                x + token[:, None] * INPUTS + column[None, :], mine & (column[None, :] < INPUTS), 0.0
            )
            down = tl.load(
                weights + column[:, None], (column[:, None] < INPUTS) & (rank[None, :] < RANKS), 0.0
            )
            sums = tl.dot(rows, down, sums, input_precision="ieee")
        place = low + (split * tokens + token[:, None]) * RANKS + rank[None, :]
        tl.store(place, sums, mine & (rank[None, :] < RANKS))
        slot = next_slot(ids, slot)


@triton.jit(do_not_specialize=["tokens"])
def expand_kernel(
    low: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    adapter_ids: tl.tensor,
    edges: tl.tensor,
    tokens: tl.tensor,
    y_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y += low B', for one block of the outputs of one part, such as the k of qkv."""
    token, part = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64), tl.program_id(2)
    first, end = tl.load(edges + part) + tl.program_id(1) * COLUMNS, tl.load(edges + part + 1)
    column = (first + tl.arange(0, COLUMNS))[None, :]
    ids = tl.load(adapter_ids + token, (token < tokens) & (first < end), 0)
    slot = next_slot(ids, 0)
    while slot < NO_SLOT:
        mine = (ids == slot)[:, None]
        weights = b + ((slot - 1).to(tl.int64) * OUTPUTS + column) * RANK
        sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for start in range(0, RANK, RANKS_BLOCK):
            rank = start + tl.arange(0, RANKS_BLOCK)
            rows = tl.zeros((TOKENS, RANKS_BLOCK), tl.float32)
            for split in range(SPLITS):
                source = low + ((split * tokens + token[:, None]) * PARTS + part) * RANK + rank[None, :]
                rows += tl.load(source, mine & (rank[None, :] < RANK), 0.0)
            up = tl.load(weights + rank[:, None], (column < end) & (rank[:, None] < RANK), 0.0)
            sums = tl.dot(rows.to(up.dtype), up, sums, input_precision="ieee")
        place, inside = y + token[:, None] * y_stride + column, mine & (column < end)
        tl.store(place, (tl.load(place, inside, 0.0).to(tl.float32) + sums).to(y.dtype.element_ty), inside)
        slot = next_slot(ids, slot)


def add_lora(
    y: Tensor, x: Tensor, a: Tensor, b: Tensor, adapter_ids: Tensor, edges: Tensor, widest_part: int
) -> Tensor:
    """Adds to `y`, in place, x A' B' with the matrices in slot `adapter_ids - 1`, or nothing for id 0.

    `a` is [slots, parts * rank, inputs], `b` is [slots, outputs, rank], and `edges` delimits the parts.
    """
    (tokens, inputs), ranks, (outputs, rank) = x.shape, a.shape[1], b.shape[1:]
    if not tokens:
        return y
    is_decode = tokens <= DECODE_TOKENS
    span = SPLIT_INPUTS * triton.cdiv(inputs, 16 * SPLIT_INPUTS) if is_decode else inputs
    splits, block = triton.cdiv(inputs, span), 16 if is_decode else 64
    blocks, parts = triton.cdiv(tokens, block), ranks // rank
    low = x.new_empty(splits, tokens, ranks, dtype=torch.float32)
    shrink_kernel[blocks, triton.cdiv(ranks, 16), splits](
        x.contiguous(), a, low, adapter_ids, tokens, inputs, ranks, span, block, 16, INPUTS_BLOCK
    )
    expand_kernel[blocks, triton.cdiv(widest_part, OUTPUTS_BLOCK), parts](
        *(low, b, y, adapter_ids, edges, tokens, y.stride(0)),
        *(outputs, parts, rank, splits, block, 16, OUTPUTS_BLOCK),
    )
    return y
