"""Grouped-query attention over the paged KV cache."""

import torch
from torch import Tensor

from chiasm_core.compute.metadata import KeySelection
from chiasm_core.compute.weights import Weights
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.indexer import Indexer
from chiasm_decoder.model.loading import check_shape, load_norm
from chiasm_decoder.model.operations import Cache, choose_operations
from chiasm_decoder.model.shapes import Architecture, AttentionShape


class Attention:
    def __init__(self, shape: Architecture, own: AttentionShape, weights: Weights, name: str) -> None:
        self.own = own
        self.new_kv_cache = choose_operations(weights.backend, shape.epsilon).new_kv_cache
        heads = {"q_proj": own.heads * (2 if own.output_gate else 1)}
        if own.shared_kv:  # some checkpoints hold these unused weights
            weights.skip(*(f"{name}.{part}." for part in ("k_proj", "v_proj", "k_norm", "v_norm")))
        elif own.keys_as_values:
            heads |= {"k_proj": own.kv_heads}
        else:
            heads |= {"k_proj": own.kv_heads, "v_proj": own.kv_heads}
        qkv = weights.linear(*(f"{name}.{part}" for part in heads), bias=own.qkv_bias)
        self.qkv = check_shape(qkv, name, shape.width, sum(heads.values()) * own.head_dim)
        out = weights.linear(f"{name}.o_proj", bias=own.out_bias)
        self.out = check_shape(out, name, own.heads * own.head_dim, shape.width)
        self.query_norm = self.key_norm = None
        if own.qk_norm:
            self.query_norm = load_norm(shape, weights, f"{name}.q_norm", own.head_dim)
        if own.qk_norm and not own.shared_kv:
            self.key_norm = load_norm(shape, weights, f"{name}.k_norm", own.head_dim)
        self.indexer = own.indexer and Indexer(shape, own.indexer, weights, f"{name}.indexer")
        weights.skip(f"{name}.rotary_emb.")

    def new_cache(self, capacity: Capacity) -> Cache:
        blocks = capacity.pool_sizes[self.own.group]
        cache = self.new_kv_cache(self.own, blocks)
        return (*cache, self.indexer.new_cache(blocks)) if self.indexer else cache

    def __call__(self, x: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        own, projected = self.own, self.qkv(x, context.adapter_ids)
        selection = None
        if self.indexer:
            assert context.indexer
            rotation, index_cache, cache = context.rotations[own.group], cache[2], cache[:2]
            selection = self.indexer(
                x, rotation, index_cache, context.indexer, context.ops, context.adapter_ids
            )
        if not own.output_gate:
            return self._attend(projected, cache, context, selection)
        heads = projected.unflatten(1, (-1, own.head_dim))
        pairs, keys_and_values = heads.split([2 * own.heads, 2 * own.kv_heads], 1)
        queries, gates = pairs[:, 0::2], pairs[:, 1::2]
        mixed = self._attend(torch.cat([queries, keys_and_values], 1).flatten(1), cache, context, selection)
        return context.ops.sigmoid_gate(mixed.view(gates.shape), gates).flatten(1)

    def _attend(
        self, qkv: Tensor, cache: Cache, context: ForwardContext, selection: KeySelection | None
    ) -> Tensor:
        own, rotation = self.own, context.rotations[self.own.group]
        query_width = own.heads * own.head_dim
        if own.keys_as_values and not own.shared_kv:
            qkv = torch.cat([qkv, qkv[:, query_width:]], 1)
        if rotation.query_scales is not None:
            qkv[:, :query_width].mul_(rotation.query_scales)
        norms = self.query_norm, self.key_norm
        return context.ops.attend(own, qkv, norms, rotation, cache, context.attention[own.group], selection)
