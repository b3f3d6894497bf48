"""The indexer of Qwen4's sparse attention, which selects the groups of keys that each token attends to.

It has a small key of its own for each token. A finished group's key is their mean, normed and rotated to the
group's first position. That key overwrites the last token's in the cache, since a rejected draft or a retried
step that changes the group always computes its last token again.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_core.compute.weights import Weights
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.model.loading import load_norm
from chiasm_decoder.model.operations import Operations
from chiasm_decoder.model.operations.plain import Group, make_groups, rotate
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import Architecture, IndexerShape

MAX_SCORES = 2**24  # at once, which bounds the memory of a long context


@dataclass(frozen=True)
class IndexerMetadata:
    """Where a batch lies in the cache, as the indexers of all the layers need it."""

    batch: AttentionMetadata
    slots: Tensor  # [tokens]
    finished: Tensor  # [groups, group_size] the slots of each group that the batch finishes
    long_sequences: list[Group]  # batches of sequences, of which some has more groups than a token selects

    @classmethod
    def of(cls, backend: Backend, own: IndexerShape, batch: AttentionMetadata) -> Self:
        slots, size = batch.slot_mapping.astype(np.int64), own.group_size
        finished = slots[slots % size == size - 1, None] + np.arange(1 - size, 1)
        shortest = (own.top_groups + 1) * size
        sequences = make_groups(batch, backend.device) if batch.key_ends.max() >= shortest else []
        long_sequences = [some for some in sequences if some.slots.shape[1] >= shortest]
        return cls(batch, backend.upload(slots), backend.upload(finished), long_sequences)


class Indexer:
    def __init__(self, shape: Architecture, own: IndexerShape, weights: Weights, name: str) -> None:
        self.own = own
        self.backend = weights.backend
        sizes = (own.heads + 1) * own.head_dim, shape.width
        self.projection = weights.linear(f"{name}.index_qk_proj", bias=False, shape=sizes)
        self.query_norm = load_norm(shape, weights, f"{name}.q_layernorm", own.head_dim)
        self.key_norm = load_norm(shape, weights, f"{name}.k_layernorm", own.head_dim)
        # torch's sums depend on the batch. In float64 that does not change which groups a CPU selects.
        self.score_dtype = torch.float64 if self.backend.device.type == "cpu" else torch.float32

    def new_cache(self, blocks: int) -> Tensor:
        size = blocks * BLOCK_TOKENS, self.own.cache_width
        return torch.empty(size, dtype=self.backend.cache_dtype, device=self.backend.device)

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: Tensor,
        metadata: IndexerMetadata,
        ops: Operations[object],
        adapter_ids: Tensor | None,
    ) -> KeySelection | None:
        """Caches the tokens' index keys. Returns None if no token has more keys than it may attend to."""
        own = self.own
        queries, keys = self.projection(x, adapter_ids).split([own.heads * own.head_dim, own.head_dim], 1)
        cache[metadata.slots] = torch.cat([keys, rotation.cos, rotation.sin], 1).to(cache.dtype)
        if len(metadata.finished):
            group_keys = self._group_keys(cache[metadata.finished].to(x.dtype), ops)
            cache[metadata.finished[:, -1], : own.head_dim] = group_keys.to(cache.dtype)
        if not metadata.long_sequences:
            return None
        queries = ops.norm(queries.reshape(-1, own.head_dim).contiguous(), self.query_norm)
        queries = rotate(queries.view(len(x), own.heads, -1), rotation)
        groups = torch.arange(own.top_groups + 1, device=x.device).repeat(len(x), 1)
        for sequences in metadata.long_sequences:
            self._select(queries, cache, sequences, groups)
        return KeySelection(groups, own.group_size, metadata.batch)

    def _group_keys(self, members: Tensor, ops: Operations[object]) -> Tensor:
        """[groups, group_size, cache_width] → [groups, head_dim]."""
        keys, angles = members.split([self.own.head_dim, self.own.rotary_dims], 2)
        mean = reduce(torch.add, keys.float().unbind(1)) / self.own.group_size
        normed = ops.norm(mean.to(members.dtype).contiguous(), self.key_norm)
        cos, sin = angles[:, 0].chunk(2, 1)
        return rotate(normed[:, None], Rotation(cos, sin, adjacent_pairs=False, query_scales=None))[:, 0]

    def _select(self, queries: Tensor, cache: Tensor, sequences: Group, groups: Tensor) -> None:
        """Overwrites the rows of `groups` for those tokens of the sequences that must choose."""
        own, size = self.own, self.own.group_size
        keys = cache[sequences.slots[:, size - 1 :: size], : own.head_dim].to(self.score_dtype).mT
        numbers = torch.arange(keys.shape[2], device=keys.device)
        # Many scores are exactly 0, and topk leaves ties in any order. This gives them to the first groups.
        tie_breaks = numbers.to(self.score_dtype) * 1e-30
        at_once = max(1, MAX_SCORES // (len(keys) * own.heads * len(numbers)))
        for tokens, ends in zip(
            sequences.tokens.split(at_once, 1), sequences.ends.split(at_once, 1), strict=True
        ):
            by_head = queries[tokens].to(self.score_dtype).flatten(1, 2) @ keys
            scores = by_head.relu_().unflatten(1, (-1, own.heads)).sum(2).sub_(tie_breaks)
            finished = ends[..., None].long() // size
            best = (
                scores.masked_fill_(numbers >= finished, -torch.inf)
                .topk(own.top_groups, sorted=False)
                .indices
            )
            selected = torch.cat([best, finished], 2)
            groups[tokens] = torch.where(finished > own.top_groups, selected, groups[tokens])
