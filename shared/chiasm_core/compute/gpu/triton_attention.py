"""Paged attention in Triton, which reads the KV cache in place."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.gpu.device_metadata import MOST_SPLITS, DeviceMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Tile:
    """One program's block sizes and launch options."""

    tokens: int
    keys: int
    warps: int
    stages: int


@triton.jit
def attend_keys(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SCALE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Adds keys [start, end) to an online softmax. Without `low` and `high`, no mask is applied."""
    peak, total, mixed = state
    column = tl.arange(0, q.shape[1])[None, :]
    for base in range(start, end, KEYS):
        position = base + tl.arange(0, KEYS)
        inside = tl.full([KEYS], 1, tl.int1) if low is None else position < end
        slot = tl.load(table + position // BLOCK, inside, 0).to(tl.int64) * BLOCK + position % BLOCK
        at, written = slot[:, None] * SLOT_STRIDE + column, inside[:, None] & (column < DIM)
        k, v = tl.load(keys + at, written, 0.0), tl.load(values + at, written, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if low is not None:
            seen = (position[None, :] >= low[:, None]) & (position[None, :] < tl.minimum(high, end)[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, rescale = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        total = total * rescale + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * rescale[:, None], input_precision="ieee")
        peak = higher
    return peak, total, mixed


@triton.jit
def attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    jobs: tl.tensor,
    tables: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    SCALE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    """One job and one KV head. A row is one query head of one token.

    A decode that is split writes `parts`, [jobs, heads, dim], and `lse` for `merge_kernel`, and not `out`.
    """
    job, kv_head = tl.program_id(0) // (HEADS // GROUP), tl.program_id(0) % (HEADS // GROUP)
    fields = jobs + (5 if DECODE else 3) * job
    if tl.load(fields + 2) == 0:  # a job that pads a CUDA graph
        return
    table = tables + tl.load(fields)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    token = (tl.load(fields + 1) + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    live = token < tl.load(fields + 2)
    wanted = live[:, None] & (column < DIM)
    q = tl.load(queries + (token * QUERY_STRIDE + head * DIM)[:, None] + column, wanted, 0.0)

    # Some token of the job sees each key from the lowest `low` to the highest `high`, so all are written.
    low, high = tl.load(first + token, live, 2**30), tl.load(last + token, live, 0)
    start, end = tl.min(low, 0), tl.max(high, 0)
    state = (
        tl.full([ROWS], -1e30, tl.float32),  # the peak is finite, since a row may see none of these keys
        tl.full([ROWS], 0, tl.float32),
        tl.full([ROWS, COLUMNS], 0, tl.float32),
    )
    own = q, keys + kv_head * DIM, values + kv_head * DIM, table
    if DECODE:
        split, splits = tl.load(fields + 3), tl.load(fields + 4)
        share = tl.cdiv(end - start, splits * KEYS) * KEYS
        start += split * share
        end = tl.minimum(end, start + share)
    else:  # most keys of a long prefill are seen by all the job's tokens, and need no mask
        shared_start = tl.minimum(
            start + tl.cdiv(tl.max(tl.where(live, low, 0), 0) - start, KEYS) * KEYS, end
        )
        shared_end = tl.maximum(tl.min(tl.where(live, high, end), 0), shared_start)
        shared_end -= (shared_end - shared_start) % KEYS
        state = attend_keys(state, *own, start, shared_start, low, high, SCALE, SLOT_STRIDE, DIM, BLOCK, KEYS)
        state = attend_keys(
            state, *own, shared_start, shared_end, None, None, SCALE, SLOT_STRIDE, DIM, BLOCK, KEYS
        )
        start = shared_end
    peak, total, mixed = attend_keys(state, *own, start, end, low, high, SCALE, SLOT_STRIDE, DIM, BLOCK, KEYS)

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if DECODE:
        part, is_split = job * HEADS + head, splits > 1
        tl.store(lse + part, peak + tl.log2(total), live & is_split)
        tl.store(parts + part[:, None] * DIM + column, mixed, wanted & is_split)
        wanted &= splits == 1
    tl.store(out + (token * HEADS + head)[:, None] * DIM + column, mixed.to(out.dtype.element_ty), wanted)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merges the splits of one head of one token, weighted by their log-sum-exps, in base 2."""
    fields, head = merges + 3 * tl.program_id(0), tl.program_id(1)
    splits = tl.load(fields + 2)
    if splits == 0:
        return
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    at, live = (tl.load(fields + 1) + split) * HEADS + head, split < splits
    own_lse = tl.load(lse + at, live, float("-inf"))
    weights = tl.exp2(own_lse - tl.max(own_lse, 0))
    shares = tl.load(
        parts + at[:, None] * DIM + column[None, :], live[:, None] & (column[None, :] < DIM), 0.0
    )
    mixed = tl.sum(shares * weights[:, None], 0) / tl.sum(weights, 0)
    token = tl.load(fields).to(tl.int64)
    tl.store(out + (token * HEADS + head) * DIM + column, mixed.to(out.dtype.element_ty), column < DIM)


def side(size: int) -> int:
    """The smallest tile side that holds `size` and that tl.dot accepts."""
    return max(16, 1 << (size - 1).bit_length())


def fitting(budget: int, dim: int, dtype: torch.dtype) -> int:
    """How many vectors of `dim` fit in about `budget` bytes of shared memory."""
    return min(64, side(budget // (side(dim) * dtype.itemsize)))


def default_tile(group: int, dim: int, dtype: torch.dtype) -> Tile:
    """A tile that fits any GPU. `group` is the number of query heads per KV head."""
    tokens = max(1, fitting(32768, dim, dtype) // group)
    return Tile(tokens, fitting(16384, dim, dtype), 8 if dim > 128 else 4, 2)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: DeviceMetadata,
    scale: float,
    decode_tile: Tile | None = None,
    prefill_tile: Tile | None = None,
    block_tokens: int = BLOCK_TOKENS,
) -> Tensor:
    """Queries of [tokens, heads, dim] over a cache of [slots, kv_heads, dim] → [tokens, heads * dim].

    Only the first axis of each may be strided. Nothing here synchronises, so a CUDA graph can capture it.
    """
    (tokens, heads, dim), kv_heads = queries.shape, keys.shape[1]
    group, out = heads // kv_heads, queries.new_empty(tokens, heads * dim)
    default = default_tile(group, dim, queries.dtype)

    def launch(jobs: Tensor, tile: Tile, parts: Tensor | None = None, lse: Tensor | None = None) -> None:
        decode = jobs is metadata.decodes
        attend_kernel[(len(jobs) // (5 if decode else 3) * kv_heads,)](
            *(queries, keys, values, out, parts, lse, jobs),
            *(metadata.block_tables, metadata.key_starts, metadata.key_ends),
            *(scale * LOG2_E, queries.stride(0), keys.stride(0), heads, group, dim, block_tokens),
            *(side(group if decode else group * tile.tokens), side(dim), tile.keys, decode),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    if len(metadata.prefills):
        launch(metadata.prefills, prefill_tile or default)
    for run in metadata.flash:
        own = keys.index_select(0, run.slots), values.index_select(0, run.slots)
        out[run.tokens] = flash_attention(queries[run.tokens], *own, scale).flatten(1)
    if decodes := len(metadata.decodes) // 5:
        parts = out.new_empty(decodes, heads, dim, dtype=torch.float32)
        lse = parts.new_empty(decodes, heads)
        launch(metadata.decodes, decode_tile or default, parts, lse)
        if merges := len(metadata.merges) // 3:
            merge_kernel[merges, heads](
                parts, lse, out, metadata.merges, heads, dim, MOST_SPLITS, side(dim), num_warps=8
            )
    return out


def flash_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """PyTorch's FlashAttention for one causal prefill, aligned at the end. All are [tokens, heads, dim]."""
    batch = queries[None], keys[None], values[None]
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        *batch, None, None, len(queries), len(keys), 0.0, True, False, scale=scale
    )[0]
    return mixed[0]
