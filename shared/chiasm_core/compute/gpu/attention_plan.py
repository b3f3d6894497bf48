"""Autotunes attention: picks the kernels for a head shape by timing them on dummy batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import triton_attention
from chiasm_core.compute.gpu.device_metadata import DeviceMetadata, causal_prefills, upload_metadata
from chiasm_core.compute.gpu.triton_attention import Tile, default_tile
from chiasm_core.compute.gpu.tuning import can_time, fastest, noise, processors
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_core.protocol.keys import BLOCK_TOKENS

LONG = 512  # in a step with more tokens than this, large tiles still keep the whole GPU busy
CONTEXT = 1000  # of the timed decodes. The timed prefill has twice as many tokens, after as many cached.


@dataclass(frozen=True)
class Plan:
    decodes: Tile
    short: Tile  # for prefills in a step of at most LONG tokens
    long: Tile
    shares: int = 1  # the jobs among which a step's decodes divide their keys, enough to fill the GPU
    flash: bool = False  # long causal prefills go to PyTorch's FlashAttention, on a copy of their KV

    def prefill_tile(self, tokens: int) -> Tile:
        return self.long if tokens > LONG else self.short

    def upload(self, backend: Backend, metadata: AttentionMetadata) -> DeviceMetadata:
        flash = causal_prefills(metadata, LONG + 1) if self.flash else []
        job_tokens = self.prefill_tile(len(metadata.slot_mapping)).tokens
        return upload_metadata(backend, metadata, job_tokens, self.shares, flash)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: DeviceMetadata, scale: float
    ) -> Tensor:
        tiles = self.decodes, self.prefill_tile(len(queries))
        return triton_attention.attend(queries, keys, values, metadata, scale, *tiles)

    def attend_selected(
        self,
        backend: Backend,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        selection: KeySelection,
        scale: float,
    ) -> Tensor:
        """Sparse attention: each token is a decode whose block table lists its groups of keys as blocks."""
        batch, groups, per_block = selection.batch, selection.groups, BLOCK_TOKENS // selection.group_size
        owners = batch.sequence_indices()
        # An unfinished group that has no key yet may lie just past its sequence's block table.
        columns = (groups // per_block).clamp_(max=batch.block_tables.shape[1] - 1)
        blocks = backend.upload(batch.block_tables)[backend.upload(owners)[:, None], columns]
        tables = (blocks * per_block + groups % per_block).int()
        decodes = replace(
            batch,
            query_starts=np.arange(len(groups) + 1, dtype=np.int32),
            block_tables=np.zeros(groups.shape, np.int32),
            key_ends=selection.key_counts(),
        )
        metadata = replace(upload_metadata(backend, decodes, 1, self.shares), block_tables=tables.flatten())
        return triton_attention.attend(
            queries, keys, values, metadata, scale, self.decodes, block_tokens=selection.group_size
        )


def decode_tiles(default: Tile) -> list[Tile]:
    """Candidates for decode. Keys are reached through a block table, so prefetching takes three stages."""
    shapes = (default.keys, 3), (default.keys, 5), (2 * default.keys, 3)
    return [default, *(replace(default, keys=keys, stages=stages) for keys, stages in shapes)]


def prefill_tiles(default: Tile) -> list[Tile]:
    large = replace(default, tokens=2 * default.tokens, warps=8)
    return list(dict.fromkeys([*decode_tiles(default)[:3], *decode_tiles(large)[1:]]))


def flash_takes(backend: Backend, dim: int) -> bool:
    return dim <= 256 and dim % 8 == 0 and backend.dtype.itemsize == 2


@cache
def plan_for(backend: Backend, heads: int, kv_heads: int, dim: int) -> Plan:
    default = default_tile(heads // kv_heads, dim, backend.dtype)
    plan = Plan(default, default, default, max(1, 4 * processors(backend.device) // kv_heads))
    if not can_time(backend):
        return plan

    def best(work: str, metadata: AttentionMetadata, plans: Mapping[str, Plan]) -> Plan:
        task = f"attention of {work} with {heads} heads of {dim} over {kv_heads}"
        return fastest_plan(backend, task, (heads, kv_heads, dim), metadata, plans)

    # The first is long, so that splitting and merging are checked too.
    lengths = [2 * CONTEXT, *(CONTEXT - n % 16 for n in range(max(0, plan.shares - 2)))]
    decodes = dummy_metadata([(length - 1, length) for length in lengths])
    plan = best("decodes", decodes, {str(x): replace(plan, decodes=x) for x in decode_tiles(default)})
    prefills = dummy_metadata([(2 * CONTEXT, 4 * CONTEXT), (3, CONTEXT // 4)])
    # The second prefill has a sliding window and a bidirectional span, to check the masks.
    prefills.key_starts[2 * CONTEXT :] = np.maximum(prefills.key_ends[2 * CONTEXT :] - CONTEXT // 6, 0)
    prefills.key_ends[-CONTEXT // 8 :] = prefills.key_ends[-1]
    plan = best("prefills", prefills, {str(x): replace(plan, long=x) for x in prefill_tiles(default)})
    if not flash_takes(backend, dim):
        return plan
    return best("causal prefills", prefills, {"Triton": plan, "FlashAttention": replace(plan, flash=True)})


def dummy_metadata(chunks: list[tuple[int, int]]) -> AttentionMetadata:
    """Causal metadata over shuffled blocks, for each sequence's query positions [start, end)."""
    width = -(-max(end for _, end in chunks) // BLOCK_TOKENS)
    tables = np.random.default_rng(0).permutation(len(chunks) * width).astype(np.int32).reshape(-1, width)
    starts = np.cumsum([0, *(end - start for start, end in chunks)], dtype=np.int32)
    positions = np.concatenate([np.arange(*chunk, dtype=np.int32) for chunk in chunks])
    zeros = np.zeros_like(positions)
    return AttentionMetadata(starts, tables, zeros - 1, zeros, positions + 1)


def fastest_plan(
    backend: Backend,
    task: str,
    shape: tuple[int, int, int],
    metadata: AttentionMetadata,
    plans: Mapping[str, Plan],
) -> Plan:
    """The fastest plan that agrees with the default tile, which the decoder checks against plain torch."""
    heads, kv_heads, dim = shape
    queries = noise(backend, len(metadata.slot_mapping), heads, dim)
    keys, values = noise(backend, 2, metadata.block_tables.size * BLOCK_TOKENS, kv_heads, dim)

    def attend(plan: Plan, uploaded: DeviceMetadata) -> Tensor:
        # The scale makes the softmax so sharp that one missed key shows in the result.
        return plan.attend(queries, keys, values, uploaded, 4 * dim**-0.5).view(-1, dim)

    tile = default_tile(heads // kv_heads, dim, backend.dtype)
    works = {name: partial(attend, plan, plan.upload(backend, metadata)) for name, plan in plans.items()}
    unsplit = Plan(tile, tile, tile)
    chosen = fastest(backend, task, works, attend(unsplit, unsplit.upload(backend, metadata)))
    return plans[chosen] if chosen else unsplit
