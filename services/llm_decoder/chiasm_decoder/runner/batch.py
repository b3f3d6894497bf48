"""One step's chunks as arrays: what the model is fed, and what each token may see."""

from collections.abc import Iterator
from dataclasses import dataclass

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
    deepstack: Tensor | None  # [sets, tokens, width], zero at text. None if the step has no such rows.
    positions: Tensor  # [tokens], or [tokens, 3] with M-RoPE
    views: list[AttentionMetadata]  # for each kind of layer
    wanted: np.ndarray  # the tokens whose logits are scored or sampled from
    tokens: np.ndarray | Tensor  # -1 where a tile's row stands. On the device if some were pending.
    adapter_ids: np.ndarray  # [tokens] each token's adapter, or 0 for none
    state_in: np.ndarray  # [sequences] slots of the recurrent layers
    state_out: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        """[sequences + 1] each sequence's first token."""
        return self.views[0].query_starts


def build_batch(model: TextModel, chunks: list[Chunk], drawn: Tensor | None = None) -> Batch:
    """`drawn` has the pending tokens, on the device."""
    shape, upload = model.shape, model.backend.upload
    lengths = [chunk.end - chunk.start + len(chunk.draft) for chunk in chunks]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    members = np.repeat(np.arange(len(chunks)), lengths)  # each token's chunk
    offsets = np.array([chunk.start for chunk in chunks], np.int32) - starts[:-1]
    places = np.arange(len(members), dtype=np.int32) + offsets[members]  # each token's index in its sequence
    causal_last, last = places + 1, places + 1

    known = np.array([token for chunk in chunks for token in chunk.tokens], np.int64)
    placed = upload(known)
    if drawn is not None:
        pending = [chunk.sequence.pending_row for chunk in chunks]
        sources = upload(np.array([-1 if row is None else row for row in pending], np.int64)[members])
        placed = torch.where(sources < 0, placed, drawn[sources])
    embeddings = model.embed(placed)
    tokens = known if drawn is None else placed
    deepstack = None
    for sequence, span, start, end, target in pieces_of_spans(chunks, starts):
        rows = upload(sequence.rows_under(span, start, end)).unflatten(1, (1 + shape.deepstack, shape.width))
        embeddings[target] = rows[:, 0]
        if shape.deepstack:
            if deepstack is None:
                deepstack = embeddings.new_zeros(shape.deepstack, *embeddings.shape)
            deepstack[:, target] = rows[:, 1:].transpose(0, 1)
        tokens[target] = -1
        if span.bidirectional:
            last[target] = end

    views = []
    for index, kind in enumerate(shape.kv_cache_groups):
        tables = padded_tables([chunk.sequence.tables[index] for chunk in chunks])
        slots = tables[members, places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
        first = np.maximum(places - kind.window + 1, 0) if kind.window else np.zeros_like(places)
        views.append(
            AttentionMetadata(starts, tables, slots, first, causal_last if kind.always_causal else last)
        )
    wanted: list[int] = []
    for chunk, end in zip(chunks, starts[1:].tolist(), strict=True):
        if chunk.scored:
            wanted += (end - len(chunk.draft) - chunk.end + position for position in chunk.scored)
        if chunk.samples:
            wanted += range(end - 1 - len(chunk.draft), end)
    adapter_ids = np.array([model.adapters.index(chunk.sequence.adapter) for chunk in chunks], np.int32)
    return Batch(
        embeddings=embeddings,
        deepstack=deepstack,
        positions=upload(mrope_positions(chunks, starts, places) if shape.mrope else places),
        views=views,
        wanted=np.array(wanted, np.int32),
        tokens=tokens,
        adapter_ids=adapter_ids[members],
        state_in=np.array([chunk.state_in for chunk in chunks], np.int32),
        state_out=np.array([chunk.state_out for chunk in chunks], np.int32),
    )


def logit_rows(chunks: list[Chunk]) -> dict[Chunk, int]:
    """The first row of the batch's logits that each chunk samples from. Those that it scores come before."""
    rows, row = {}, 0
    for chunk in chunks:
        rows[chunk] = row = row + len(chunk.scored)
        row += 1 + len(chunk.draft) if chunk.samples else 0
    return rows


def pieces_of_spans(
    chunks: list[Chunk], starts: np.ndarray
) -> Iterator[tuple[Sequence, Span, int, int, slice]]:
    """The part [start, end) of each span that a chunk holds, and which of the step's tokens that is."""
    for chunk, offset in zip(chunks, starts.tolist(), strict=False):
        for span in chunk.sequence.spans_within(chunk.start, chunk.end):
            start, end = max(span.position, chunk.start), min(span.end, chunk.end)
            first = offset + start - chunk.start
            yield chunk.sequence, span, start, end, slice(first, first + end - start)


def padded_tables(lists: list[list[int]]) -> np.ndarray:
    tables = np.zeros((len(lists), max(map(len, lists))), np.int32)
    for row, table in zip(tables, lists, strict=True):
        row[: len(table)] = table
    return tables


def mrope_positions(chunks: list[Chunk], starts: np.ndarray, places: np.ndarray) -> np.ndarray:
    """[tokens, 3] of time, line and column.

    Text has three equal coordinates. A grid that starts at p has its cell (r, c) at
    (p + time, p + r, p + c), and what follows it resumes at p plus its advance, or else its longer side.
    """
    positions = places[:, None].repeat(3, 1)
    for chunk, begin, end in zip(chunks, starts[:-1].tolist(), starts[1:].tolist(), strict=True):
        sequence, own = chunk.sequence, positions[begin:end]
        if chunk.start >= sequence.prompt_length:
            own -= sequence.grid_shift
            continue
        for span in sequence.spans:
            if span.grid:
                own += grid_offsets(span, span.grid[1], places[begin:end] - span.position)
    return positions


def grid_offsets(span: Span, columns: int, distances: np.ndarray) -> np.ndarray:
    """[tokens, 3]: how a grid moves the coordinates of the tokens at `distances` from its first cell."""
    offsets = np.zeros((len(distances), 3), np.int32)
    offsets[distances >= span.count] = -span.positions_saved
    inside = (distances >= 0) & (distances < span.count)
    cells = distances[inside]
    offsets[inside] = (
        np.stack([np.full_like(cells, span.time), cells // columns, cells % columns], 1) - cells[:, None]
    )
    return offsets
