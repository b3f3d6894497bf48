"""Flattens a step's chunks into the model's inputs and attention metadata."""

from array import array
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import Span
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.scheduling.sequence import Chunk, Sequence


@dataclass(frozen=True)
class Batch:
    embeddings: Tensor  # [tokens, width]
    deepstack: Tensor | None  # [sets, tokens, width], zero at text. None if the step has no image tokens.
    positions: Tensor  # [tokens], or [tokens, 3] with M-RoPE
    attention: list[AttentionMetadata]  # for each KV cache group
    logits_indices: np.ndarray  # the tokens whose logits are scored or sampled from
    # Token ids, inverted (~id) at image tokens. On the device if some came from the step in flight.
    tokens: np.ndarray | Tensor
    adapter_ids: np.ndarray  # [tokens] each token's adapter, or 0 for none
    state_in: np.ndarray  # [sequences] slots of the recurrent states
    state_out: np.ndarray

    @property
    def query_starts(self) -> np.ndarray:
        """[sequences + 1] each sequence's first token."""
        return self.attention[0].query_starts


@dataclass(slots=True)
class PendingTokens:
    """The tokens that the step in flight samples, which the next step reads without the host seeing them."""

    ids: Tensor | np.ndarray
    last_index: dict[Sequence, int]  # of each sequence's last token in `ids`


def build_batch(model: TextModel, chunks: list[Chunk], pending: PendingTokens | None = None) -> Batch:
    shape, upload = model.shape, model.backend.upload
    ids: list[int] = []
    logits_indices: list[int] = []
    columns: list[int] = []  # each chunk's offset, adapter id, state_in and state_out
    starts, image_spans = [0], list[tuple[Chunk, Span, int]]()
    adapter_id_of = {fingerprint: index for index, fingerprint in enumerate(model.adapters)}
    for chunk in chunks:
        sequence, offset = chunk.sequence, len(ids) - chunk.start  # from a position to an index in the batch
        ids += sequence.tokens[chunk.start : chunk.end] or (0,)  # 0 stands in for a pending token
        if chunk.draft:
            ids += chunk.draft
        starts.append(end := len(ids))
        columns += offset, adapter_id_of[sequence.request.adapter], chunk.state_in, chunk.state_out
        if chunk.start < sequence.prompt_length:
            image_spans += (
                (chunk, x, offset) for x in sequence.embeddings.spans_within(chunk.start, chunk.end)
            )
            logits_indices += range(offset + chunk.scored.start, offset + chunk.scored.stop)
        if chunk.samples:
            logits_indices += range(offset + chunk.end - 1, end) if chunk.draft else (end - 1,)
    query_starts = np.array(starts, np.int32)
    chunk_of = np.arange(len(chunks)).repeat(query_starts[1:] - query_starts[:-1])  # for each token
    offsets, adapter_ids, state_in, state_out = np.array(columns, np.int32).reshape(-1, 4).T.copy()
    positions = np.arange(len(ids), dtype=np.int32) - offsets[chunk_of]
    # Each token attends to the keys before its end. A bidirectional image extends `key_ends` to its own end.
    causal_ends, key_ends = positions + 1, positions + 1

    tokens: np.ndarray | Tensor = np.array(ids, np.int64)
    if pending:
        sources = np.full(len(ids), -1)
        sources[query_starts[:-1]] = [pending.last_index.get(chunk.sequence, -1) for chunk in chunks]
        indices = upload(sources)
        tokens = torch.where(indices < 0, upload(tokens), upload(pending.ids)[indices])
    embeddings, deepstack = model.embed(upload(tokens)), None
    if image_spans and shape.deepstack:
        deepstack = embeddings.new_zeros(shape.deepstack, *embeddings.shape)
    for chunk, span, offset in image_spans:
        start, end = max(span.position, chunk.start), min(span.end, chunk.end)
        target = slice(offset + start, offset + end)
        image = upload(chunk.sequence.embeddings.slice(span, start, end))
        image = image.unflatten(1, (1 + shape.deepstack, shape.width))
        embeddings[target] = image[:, 0]
        tokens[target] ^= -1
        if deepstack is not None:
            deepstack[:, target] = image[:, 1:].transpose(0, 1)
        if span.bidirectional:
            key_ends[target] = end
    if model.pooling:
        for chunk, (first, last) in zip(chunks, pairwise(starts), strict=True):
            if chunk.sequence.bidirectional:
                key_ends[first:last] = chunk.end

    attention, (blocks, within_block) = [], np.divmod(positions, BLOCK_TOKENS)
    for index, group in enumerate(shape.kv_cache_groups):
        tables = padded_tables([chunk.sequence.allocation.block_tables[index] for chunk in chunks])
        slots = tables[chunk_of, blocks] * BLOCK_TOKENS + within_block
        key_starts = (
            np.maximum(causal_ends - group.window, 0) if group.window else np.zeros(len(ids), np.int32)
        )
        ends = causal_ends if group.always_causal else key_ends
        attention.append(AttentionMetadata(query_starts, tables, slots, key_starts, ends))
    if shape.mrope:
        positions = mrope_positions(chunks, chunk_of, positions, image_spans)
    return Batch(
        embeddings=embeddings,
        deepstack=deepstack,
        positions=upload(positions),
        attention=attention,
        logits_indices=np.array(logits_indices, np.int32),
        tokens=tokens,
        adapter_ids=adapter_ids[chunk_of],
        state_in=state_in,
        state_out=state_out,
    )


def padded_tables(tables: "list[array[int]]") -> np.ndarray:
    size = 4 * max(map(len, tables))
    joined = bytearray().join([table.tobytes().ljust(size, b"\0") for table in tables])
    return np.frombuffer(joined, np.int32).reshape(len(tables), -1)


def mrope_positions(
    chunks: list[Chunk],
    chunk_of: np.ndarray,
    positions: np.ndarray,
    image_spans: list[tuple[Chunk, Span, int]],
) -> np.ndarray:
    """[tokens, 3] of time, height and width.

    Text has three equal coordinates. A grid that starts at p has its cell (r, c) at
    (p + time, p + r, p + c), and what follows it resumes at p plus its advance, or else its longer side.
    """
    lags = np.array([chunk.sequence.embeddings.mrope_lag(chunk.start) for chunk in chunks], np.int32)
    coordinates: np.ndarray = (positions - lags[chunk_of])[:, None].repeat(3, 1)
    for chunk, span, offset in image_spans:
        if span.grid:
            own = slice(offset + max(span.position, chunk.start), offset + chunk.end + len(chunk.draft))
            coordinates[own] += grid_offsets(span, span.grid[1], positions[own] - span.position)
    return coordinates


def grid_offsets(span: Span, columns: int, distances: np.ndarray) -> np.ndarray:
    """[tokens, 3]: how a grid moves the coordinates of the tokens at `distances` after its first cell."""
    offsets = np.full((len(distances), 3), -span.positions_saved, np.int32)
    cells = distances[distances < span.count]
    grid = np.stack([np.full_like(cells, span.time), cells // columns, cells % columns], 1)
    offsets[: len(cells)] = grid - cells[:, None]
    return offsets
