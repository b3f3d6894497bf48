"""Chooses how one shape of attention runs, by timing the ways on made-up steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import triton_attention
from chiasm_core.compute.gpu.device_metadata import DeviceMetadata, causal_runs, upload_metadata
from chiasm_core.compute.gpu.triton_attention import Tile, default_tile
from chiasm_core.compute.gpu.tuning import can_time, fastest, noise, processors
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

LONG = 512  # tokens in a step, beyond which large tiles still leave work for the whole GPU
CONTEXT = 1000  # of the next tokens that are timed. The prompt is twice as long, after as many again.


@dataclass(frozen=True)
class Plan:
    decodes: Tile
    short: Tile  # for the runs of a step that is not long
    long: Tile
    flash: bool = False  # long causal runs are copied out of the cache, for PyTorch's kernel

    def prefill_tile(self, tokens: int) -> Tile:
        """In a step of `tokens`."""
        return self.long if tokens > LONG else self.short

    def upload(self, backend: Backend, view: AttentionMetadata) -> DeviceMetadata:
        whole = causal_runs(view, LONG + 1) if self.flash else []
        return upload_metadata(backend, view, self.prefill_tile(len(view.slot_mapping)).tokens, whole)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, view: DeviceMetadata, scale: float
    ) -> Tensor:
        tiles = self.decodes, self.prefill_tile(len(queries))
        return triton_attention.attend(queries, keys, values, view, scale, *tiles)


def decode_tiles(usual: Tile) -> list[Tile]:
    """Each key is reached through its table, so it takes three stages to read one tile ahead."""
    shapes = (usual.keys, 3), (usual.keys, 5), (2 * usual.keys, 3)
    return [usual, *(replace(usual, keys=keys, stages=stages) for keys, stages in shapes)]


def prefill_tiles(usual: Tile) -> list[Tile]:
    large = replace(usual, tokens=2 * usual.tokens, warps=8)
    return list(dict.fromkeys([*decode_tiles(usual)[:3], *decode_tiles(large)[1:]]))


@cache
def plan_for(backend: Backend, heads: int, kv_heads: int, dim: int) -> Plan:
    usual = default_tile(heads // kv_heads, dim, backend.dtype)
    plan = Plan(usual, usual, usual)
    if not can_time(backend):
        return plan

    def best(work: str, view: AttentionMetadata, plans: Mapping[str, Plan]) -> Plan:
        task = f"attention of {work} with {heads} heads of {dim} over {kv_heads}"
        return fastest_plan(backend, task, (heads, kv_heads, dim), view, plans)

    count = max(1, 4 * processors(backend.device) // kv_heads)
    next_tokens = dummy_metadata([(CONTEXT - 1 - n % 16, CONTEXT - n % 16) for n in range(count)])
    plan = best("next tokens", next_tokens, {str(x): replace(plan, decodes=x) for x in decode_tiles(usual)})
    prompts = dummy_metadata([(2 * CONTEXT, 4 * CONTEXT), (3, CONTEXT // 4)])
    # The second has a window and a bidirectional span, so that the masks are checked.
    prompts.key_starts[2 * CONTEXT :] = np.maximum(prompts.key_ends[2 * CONTEXT :] - CONTEXT // 6, 0)
    prompts.key_ends[-CONTEXT // 8 :] = prompts.key_ends[-1]
    plan = best("prompts", prompts, {str(x): replace(plan, long=x) for x in prefill_tiles(usual)})
    if dim > 256 or dim % 8 or backend.dtype.itemsize > 2:  # which PyTorch's kernel does not take
        return plan
    return best("causal prompts", prompts, {"Triton": plan, "FlashAttention": replace(plan, flash=True)})


def dummy_metadata(chunks: list[tuple[int, int]]) -> AttentionMetadata:
    """Each sequence's new tokens [start, end), over shuffled blocks."""
    width = -(-max(end for _, end in chunks) // BLOCK_TOKENS)
    tables = np.random.default_rng(0).permutation(len(chunks) * width).astype(np.int32).reshape(-1, width)
    starts = np.cumsum([0, *(end - start for start, end in chunks)], dtype=np.int32)
    places = np.concatenate([np.arange(*chunk, dtype=np.int32) for chunk in chunks])
    return AttentionMetadata(starts, tables, np.full_like(places, -1), np.zeros_like(places), places + 1)


def fastest_plan(
    backend: Backend,
    task: str,
    shape: tuple[int, int, int],
    view: AttentionMetadata,
    plans: Mapping[str, Plan],
) -> Plan:
    """Each must agree with the usual tile, which the decoder compares with plain torch."""
    heads, kv_heads, dim = shape
    queries = noise(backend, len(view.slot_mapping), heads, dim)
    keys, values = noise(backend, 2, view.block_tables.size * BLOCK_TOKENS, kv_heads, dim)

    def attend(plan: Plan, placed: DeviceMetadata) -> Tensor:
        # So sharp that a few keys make up each head's result, and one that is missed shows.
        return plan.attend(queries, keys, values, placed, 4 * dim**-0.5).view(-1, dim)

    tile = default_tile(heads // kv_heads, dim, backend.dtype)
    usual = Plan(tile, tile, tile)
    works = {name: partial(attend, plan, plan.upload(backend, view)) for name, plan in plans.items()}
    chosen = fastest(backend, task, works, attend(usual, usual.upload(backend, view)))
    return plans[chosen] if chosen else usual
