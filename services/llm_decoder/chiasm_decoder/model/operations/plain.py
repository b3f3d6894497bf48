"""The operations in plain torch, on any device. The C and Triton ones are tested against these."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.model.operations.interface import Cache, HeadNorms
from chiasm_decoder.model.rotary import Rotation
from chiasm_decoder.model.shapes import AttentionShape

GATHER_TOKENS = 16384  # the most keys that are copied out of the cache for one group of sequences
MAX_MASK = 2**25  # elements in one call's mask, which bounds the memory of a long context's attention

Part = tuple[Tensor, Tensor]  # some columns of `Group.tokens`, and their mask: [sequences, 1, rows, keys]


@dataclass(frozen=True)
class Group:
    """Sequences with equal query lengths, which share their calls of scaled_dot_product_attention."""

    tokens: Tensor  # [sequences, queries] indices into the batch
    slots: Tensor  # [sequences, keys]
    starts: Tensor  # [sequences, queries] a query sees the keys [start, end) of its row of `slots`
    ends: Tensor
    kept: dict[int, list[Part]] = field(default_factory=dict)  # the parts of a small group, for later layers

    def parts(self, repeats: int) -> Iterable[Part]:
        """Splits the queries so that no mask is too large. Each query has `repeats` rows in its mask."""
        if repeats in self.kept:
            return self.kept[repeats]
        positions = torch.arange(self.slots.shape[1], device=self.slots.device, dtype=self.starts.dtype)
        at_once = max(1, MAX_MASK // (repeats * self.slots.numel()))
        splits = (x.split(at_once, 1) for x in (self.tokens, self.starts[..., None], self.ends[..., None]))
        parts = (
            (tokens, ((positions >= starts) & (positions < ends)).repeat(1, repeats, 1)[:, None])
            for tokens, starts, ends in zip(*splits, strict=True)
        )
        return parts if at_once < self.tokens.shape[1] else self.kept.setdefault(repeats, list(parts))


@dataclass(frozen=True)
class GroupedMetadata:
    slot_mapping: Tensor  # [tokens]
    groups: list[Group]


class PlainOperations:
    def __init__(self, backend: Backend, epsilon: float) -> None:
        self.backend = backend
        self.epsilon = epsilon

    def norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        return F.rms_norm(x.float(), weight.shape, weight, self.epsilon).to(x.dtype)

    def add_norm(
        self, x: Tensor, branch: Tensor, after: Tensor | None, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + self.norm(branch, after)
        return x, self.norm(x, before)

    def gated_matmul(self, gate_up: Linear, x: Tensor, adapter_ids: Tensor | None) -> Tensor:
        return gate_up(x, adapter_ids)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh_()

    def new_kv_cache(self, shape: AttentionShape, blocks: int) -> Cache:
        return new_slot_cache(self.backend, shape, blocks)

    def prepare_attention(self, shape: AttentionShape, metadata: AttentionMetadata) -> GroupedMetadata:
        device = self.backend.device
        return GroupedMetadata(
            torch.from_numpy(metadata.slot_mapping).to(device), make_groups(metadata, device)
        )

    def attend(
        self,
        shape: AttentionShape,
        qkv: Tensor,
        norms: HeadNorms,
        rotation: Rotation,
        cache: Cache,
        metadata: GroupedMetadata,
        selection: KeySelection | None = None,
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, shape.head_dim))
        queries = rotate(self.norm(heads[:, : shape.heads], norms[0]), rotation)
        if not shape.shared_kv:
            keys, values = heads[:, shape.heads :].chunk(2, 1)
            if shape.value_norm:
                values = F.rms_norm(values.float(), [shape.head_dim], eps=self.epsilon).to(values.dtype)
            cache[0][metadata.slot_mapping] = rotate(self.norm(keys, norms[1]), rotation)
            cache[1][metadata.slot_mapping] = values
        return attend_gathered(queries, cache, metadata.groups, shape.scale, selection)


def new_slot_cache(backend: Backend, shape: AttentionShape, blocks: int) -> Cache:
    """Keys and values, each [slots, kv_heads, dim]."""
    size = 2, blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_dim
    return torch.empty(size, dtype=backend.dtype, device=backend.device).unbind()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin, pairs = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    rotary, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    axis, sizes = (-1, (pairs, 2)) if rotation.adjacent_pairs else (-2, (2, pairs))
    a, b = rotary.unflatten(-1, sizes).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([rotated, rest], -1)


def make_groups(metadata: AttentionMetadata, device: torch.device) -> list[Group]:
    lengths = np.diff(metadata.query_starts)
    low, high = (
        metadata.key_starts[metadata.query_starts[:-1]],
        metadata.key_ends[metadata.query_starts[1:] - 1],
    )
    members: list[list[int]] = []
    for index in np.lexsort((low - high, lengths)):  # by query length, then longest context first
        leader = members[-1][0] if members else None
        alike = leader is not None and lengths[leader] == lengths[index]
        if alike and (len(members[-1]) + 1) * (high[leader] - low[leader]) <= GATHER_TOKENS:
            members[-1].append(index)
        else:
            members.append([index])
    groups = []
    for group in members:
        tokens = metadata.query_starts[group, None] + np.arange(lengths[group[0]])
        positions = low[group, None] + np.arange((high - low)[group].max())
        visible = (edges[tokens] - low[group, None] for edges in (metadata.key_starts, metadata.key_ends))
        # Padding repeats the sequence's own last token: an unwritten slot may hold NaN.
        positions = np.minimum(positions, high[group, None] - 1)
        blocks = np.take_along_axis(metadata.block_tables[group], positions // BLOCK_TOKENS, 1)
        arrays = tokens, blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, *visible
        indices, slots, starts, ends = (torch.from_numpy(array).to(device) for array in arrays)
        groups.append(Group(indices, slots, starts, ends))
    return groups


def attend_gathered(
    queries: Tensor, cache: Cache, groups: list[Group], scale: float, selection: KeySelection | None = None
) -> Tensor:
    """Attention over copies of the cached keys and values. A KV head's query heads go in as more queries.

    On CUDA, `enable_gqa` with a mask would select torch's math kernel, which stores every score.
    """
    mixed, kv_heads = torch.empty_like(queries), cache[0].shape[1]
    by_kv_head = queries.unflatten(1, (kv_heads, -1))
    repeats, selected = by_kv_head.shape[2], selection.mask() if selection else None
    for group in groups:
        keys, values = (half[group.slots].transpose(1, 2) for half in cache)
        for tokens, mask in group.parts(repeats):
            if selection and selected is not None:  # such a model has no window, so keys start at position 0
                by_key = selected[tokens].repeat_interleave(selection.group_size, 2)[..., : keys.shape[2]]
                mask = mask & by_key.repeat(1, repeats, 1)[:, None]
            rows = by_kv_head[tokens].permute(0, 2, 3, 1, 4).flatten(2, 3)  # [sequences, kv_heads, rows, dim]
            out = F.scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
            mixed[tokens] = out.unflatten(2, (repeats, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)
    return mixed.flatten(1)
