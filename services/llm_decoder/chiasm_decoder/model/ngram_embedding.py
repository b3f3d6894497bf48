"""Adds Qwen4's n-gram embeddings to the residual streams, through a gate and a dilated causal convolution.

The convolution reads earlier tokens' gated embeddings. Those are computed again from what each token leaves
in its KV cache slot, which is only its id and its gates. So prefix caching and drafts need no other state.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.compute.weights import Weights
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.loading import load_float32
from chiasm_decoder.model.ngram_table import NgramTable
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.residual_streams import StreamNorm, spread
from chiasm_decoder.model.shapes import Architecture, NgramShape


@dataclass(frozen=True)
class Taps:
    """The distinct tokens that the convolution reads for a batch, which include the batch's own."""

    history: np.ndarray  # [read, longest] each one's slot, then the slots before it; -1 before position 0
    readers: np.ndarray  # [read] a token of the batch that reads it
    rows: np.ndarray  # [tokens, conv_width] each tap's index into those. The last tap is the token itself.
    before_start: np.ndarray  # [tokens, conv_width] the taps that read zeros instead


def find_taps(own: NgramShape, batch: AttentionMetadata) -> Taps:
    owners = batch.sequence_indices()
    ends = batch.query_starts[1:][owners]
    positions = batch.key_ends[ends - 1] - ends + np.arange(len(owners))

    def slots_of(sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
        blocks, within = np.divmod(positions.clip(0), BLOCK_TOKENS)
        slots: np.ndarray = batch.block_tables[sequences[:, None], blocks].astype(np.int64) * BLOCK_TOKENS
        return np.where(positions < 0, -1, slots + within)

    tapped = positions[:, None] - own.longest * np.arange(own.conv_width)[::-1]
    _, firsts, rows = np.unique(slots_of(owners, tapped.clip(0)), return_index=True, return_inverse=True)
    readers, read = firsts // own.conv_width, tapped.ravel()[firsts].clip(0)
    history = slots_of(owners[readers], read[:, None] - np.arange(own.longest))
    return Taps(history, readers, rows.reshape(tapped.shape), tapped < 0)


class NgramEmbedding:
    def __init__(self, shape: Architecture, own: NgramShape, weights: Weights, name: str) -> None:
        assert shape.residual_streams
        self.own, self.backend, self.count = own, weights.backend, shape.residual_streams.count
        self.table = NgramTable(own, weights, f"{name}.ple_embedding")
        width = self.count * shape.width
        self.keys = weights.linear(f"{name}.key_proj", bias=False, shape=(width, own.width))
        self.values = weights.linear(f"{name}.value_proj", bias=False, shape=(shape.width, own.width))
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(shape, weights, f"{name}.norm_{part}") for part in ("key", "query", "conv")
        )
        conv = load_float32(weights, f"{name}.conv1d.weight", width, 1, own.conv_width)
        self.conv = conv[:, 0].T.reshape(own.conv_width, self.count, shape.width).contiguous()

    def new_cache(self, capacity: Capacity) -> Cache:
        """For each KV cache slot, its token's id on the host, and the logits of its gates on the device."""
        slots = capacity.pool_sizes[0] * BLOCK_TOKENS
        gates = torch.empty(slots, self.count, dtype=self.backend.dtype, device=self.backend.device)
        return torch.zeros(slots, dtype=torch.int32), gates

    def __call__(self, streams: Tensor, tokens: Tensor, cache: Cache, context: ForwardContext) -> Tensor:
        """`tokens` are the batch's ids on the host, inverted at image tokens."""
        assert context.indexer
        batch, upload, (ids, gates) = context.indexer.batch, self.backend.upload, cache
        ids.numpy()[batch.slot_mapping] = torch.where(tokens < 0, ~tokens, tokens).numpy()
        taps = find_taps(self.own, batch)
        history = np.where(taps.history < 0, self.own.eos_token, ids.numpy()[taps.history]).astype(np.int64)
        embeddings, rows = upload(self.table(history).to(streams.dtype)), upload(taps.rows)

        keys = self.keys(embeddings[rows[:, -1]], context.adapter_ids).view_as(streams)
        products = self.key_norm(keys, context) * self.query_norm(streams, context)
        scores = products.sum(2) * streams.shape[2] ** -0.5
        gates[context.indexer.slots] = scores.abs().clamp_(min=1e-6).sqrt_() * scores.sign()

        adapter_ids = None if context.adapter_ids is None else context.adapter_ids[upload(taps.readers)]
        gated = spread(
            self.values(embeddings, adapter_ids), gates[upload(taps.history[:, 0].copy())], context
        )
        normed, padding = self.conv_norm(gated, context), upload(taps.before_start)[..., None, None]
        terms = (
            normed[rows[:, tap]].masked_fill_(padding[:, tap], 0) * weight
            for tap, weight in enumerate(self.conv)
        )
        convolved = reduce(torch.add, terms).to(streams.dtype)
        return streams + (gated[rows[:, -1]] + context.ops.sigmoid_gate(convolved, convolved))  # a SiLU
