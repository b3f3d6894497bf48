"""Fused Triton kernels, in float32, for the work between a layer's matmuls: norms, gates and RoPE."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_core.compute.quant.quantised import FLOAT8, FLOAT8_MAX

ELEMENTS = 2048  # that one program handles
LARGEST_LEVEL = tl.constexpr(FLOAT8_MAX)


class Fp8Rows(NamedTuple):
    """Activations quantised for a W8A8 matmul, with a scale for each token."""

    levels: Tensor  # float8 [tokens, width]
    scales: Tensor  # float32 [tokens, 1]

    @classmethod
    def empty(cls, tokens: int, width: int, device: torch.device) -> "Fp8Rows":
        levels = torch.empty(tokens, width, dtype=FLOAT8, device=device)
        return cls(levels, levels.new_empty(tokens, 1, dtype=torch.float32))


def whole_rows(width: int) -> tuple[int, int, int]:
    """The rows, columns and warps of a program that needs all of a row at once."""
    columns = triton.next_power_of_2(width)
    return max(1, ELEMENTS // columns), columns, 8 if columns <= 8192 else 16


@triton.jit
def store_fp8(
    rows: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Quantises complete rows, which are zero beyond WIDTH, to fp8 and stores them."""
    wide, column = rows.to(tl.float32), tl.arange(0, rows.shape[1])[None, :]
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-12)[:, None] / LARGEST_LEVEL
    tl.store(scales + token, scale, token < tokens)
    fp8 = (wide * (1 / scale)).to(levels.dtype.element_ty)
    tl.store(levels + token * WIDTH + column, fp8, (token < tokens) & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def quantise_kernel(
    x: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    rows = tl.load(x + token * WIDTH + column, (token < tokens) & (column < WIDTH), 0.0)
    store_fp8(rows, levels, scales, token, tokens, WIDTH)


def quantise_rows(x: Tensor) -> Fp8Rows:
    tokens, width = x.shape
    fp8, (rows, columns, warps) = Fp8Rows.empty(tokens, width, x.device), whole_rows(width)
    quantise_kernel[(triton.cdiv(tokens, rows),)](x, *fp8, tokens, width, rows, columns, num_warps=warps)
    return fp8


@triton.jit
def normed(x: tl.tensor, weight: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPSILON)[:, None] * weight


@triton.jit(do_not_specialize=["tokens"])
def add_norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    after: tl.tensor,
    before: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, live = token * WIDTH + column, (token < tokens) & (column < WIDTH)
    total = tl.load(x + at, live, 0.0)
    if branch is not None:
        added = tl.load(branch + at, live, 0.0).to(tl.float32)
        if after is not None:
            added = normed(added, tl.load(after + column, column < WIDTH, 0.0), WIDTH, EPSILON)
        total = (total.to(tl.float32) + added).to(out.dtype.element_ty)
        tl.store(summed + at, total, live)
    result = normed(total.to(tl.float32), tl.load(before + column, column < WIDTH, 0.0), WIDTH, EPSILON)
    result = result.to(out.dtype.element_ty)
    tl.store(out + at, result, live)
    if levels is not None:
        store_fp8(result, levels, scales, token, tokens, WIDTH)


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    after: Tensor | None,
    before: Tensor,
    epsilon: float,
    fp8: Fp8Rows | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns x + branch, and that sum normed by `before`. `after`, if given, first norms the branch.

    The normed sum is also written to `fp8`, if that is given.
    """
    tokens, width = x.shape
    summed, out = x if branch is None else torch.empty_like(x), torch.empty_like(x)
    rows, columns, warps = whole_rows(width)
    add_norm_kernel[(triton.cdiv(tokens, rows),)](
        *(x, branch, after, before, summed, out, *(fp8 or (None, None))),
        *(tokens, epsilon, width, rows, columns),
        num_warps=warps,
    )
    return summed, out


@triton.jit(do_not_specialize=["tokens"])
def gate_kernel(
    both: tl.tensor,
    out: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source, live = both + token * 2 * WIDTH + column, (token < tokens) & (column < WIDTH)
    x, up = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    result = (x * tl.sigmoid(x * (LINEAR + CUBIC * x * x)) * up).to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + column, result, live)
    if levels is not None:
        store_fp8(result, levels, scales, token, tokens, WIDTH)


def gate(both: Tensor, linear: float, cubic: float, fp8: Fp8Rows | None = None) -> Tensor:
    """[tokens, 2 * width] of x and up → x * sigmoid(linear x + cubic x^3) * up, also into `fp8`."""
    tokens, width = len(both), both.shape[1] // 2
    out = both.new_empty(tokens, width)
    rows, columns, warps = whole_rows(width if fp8 else min(width, ELEMENTS))
    gate_kernel[triton.cdiv(tokens, rows), triton.cdiv(width, columns)](
        *(both, out, *(fp8 or (None, None)), tokens, float(linear), float(cubic), width, rows, columns),
        num_warps=warps,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def sigmoid_gate_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    token, head, column = at // (HEADS * DIM), at // DIM % HEADS, at % DIM
    live = token < tokens
    opening = tl.load(gate + token * TOKEN_STRIDE + head * HEAD_STRIDE + column * COLUMN_STRIDE, live, 0.0)
    result = tl.load(x + at, live, 0.0).to(tl.float32) * tl.sigmoid(opening.to(tl.float32))
    tl.store(out + at, result.to(out.dtype.element_ty), live)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [tokens, heads, dim]. Only the gate may be strided."""
    tokens, heads, dim = x.shape
    out = torch.empty_like(x)
    sigmoid_gate_kernel[(triton.cdiv(x.numel(), ELEMENTS),)](
        x, gate, out, tokens, *gate.stride(), heads, dim, ELEMENTS
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def rotate_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Norms and rotates heads, and writes the KV cache. A row is one query, key or value head of one token.

    `a` and `b` pair its dimensions. The first PAIRS pairs rotate, and the rest by an angle of zero.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    HALF: tl.constexpr = DIM // 2
    column = tl.arange(0, COLUMNS)[None, :]
    inside = column < HALF
    live = (token < tokens) & inside
    if ADJACENT:
        at_a, at_b = 2 * column, 2 * column + 1
    elif PAIRS == HALF:  # kept apart, since the compiler must see that the columns are contiguous
        at_a, at_b = column, column + HALF
    else:
        at_a = tl.where(column < PAIRS, column, column + PAIRS)
        at_b = tl.where(column < PAIRS, column + PAIRS, column + HALF)
    raw_a = tl.load(qkv + row * DIM + at_a, live, 0.0)
    raw_b = tl.load(qkv + row * DIM + at_b, live, 0.0)
    a, b = raw_a.to(tl.float32), raw_b.to(tl.float32)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + EPSILON)[:, None]  # compiled away if unused
    if VALUE_NORM:
        raw_a, raw_b = (a * scale).to(raw_a.dtype), (b * scale).to(raw_b.dtype)
    if query_norm is not None:
        of_query, of_key = query_norm + at_a, key_norm + at_a
        a *= scale * tl.where(is_query, tl.load(of_query, inside, 0.0), tl.load(of_key, inside, 0.0))
        of_query, of_key = query_norm + at_b, key_norm + at_b
        b *= scale * tl.where(is_query, tl.load(of_query, inside, 0.0), tl.load(of_key, inside, 0.0))
    c = tl.load(cos + token * PAIRS + column, live & (column < PAIRS), 1.0).to(tl.float32)
    s = tl.load(sin + token * PAIRS + column, live & (column < PAIRS), 0.0).to(tl.float32)
    turned_a, turned_b = (a * c - b * s).to(raw_a.dtype), (b * c + a * s).to(raw_a.dtype)

    target = queries + (token * HEADS + head) * DIM
    tl.store(target + at_a, turned_a, live & is_query)
    tl.store(target + at_b, turned_b, live & is_query)
    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    kept = inside & (slot >= 0)
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    target = keys + (slot * KV_HEADS + head - HEADS) * DIM
    tl.store(target + at_a, turned_a, kept & is_key)
    tl.store(target + at_b, turned_b, kept & is_key)
    target = values + (slot * KV_HEADS + head - HEADS - KV_HEADS) * DIM
    tl.store(target + at_a, raw_a, kept & is_value)
    tl.store(target + at_b, raw_b, kept & is_value)


def rotate_and_store(
    qkv: Tensor,
    rotation: tuple[Tensor, Tensor],
    norms: tuple[Tensor | None, Tensor | None],
    epsilon: float,
    cache: tuple[Tensor, Tensor],
    slots: Tensor,
    adjacent_pairs: bool,
    value_norm: bool,
    only_queries: bool,
) -> Tensor:
    """Norms and rotates queries and keys, puts keys and values in their slots, and returns the queries.

    qkv is [tokens, (heads + 2 * kv_heads) * dim], unless it has `only_queries`. A token with a negative
    slot writes nothing.
    """
    tokens, (_, kv_heads, dim) = len(qkv), cache[0].shape
    if only_queries:
        kv_heads, norms = 0, (norms[0], norms[0])
    heads, columns = qkv.shape[1] // dim - 2 * kv_heads, triton.next_power_of_2(dim // 2)
    queries, rows = qkv.new_empty(tokens, heads, dim), ELEMENTS // 2 // columns
    rotate_kernel[(triton.cdiv(qkv.numel() // dim, rows),)](
        *(qkv, *rotation, *norms, slots, queries, *cache, tokens),
        *(epsilon, heads, kv_heads, dim, rotation[0].shape[1], adjacent_pairs, value_norm, rows, columns),
    )
    return queries
