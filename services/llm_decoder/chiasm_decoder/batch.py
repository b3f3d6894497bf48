"""One step's chunks as arrays: what the model is fed, and what each token may see."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from chiasm_core.compute.attention import View
from chiasm_core.keys import BLOCK_TOKENS
from chiasm_decoder.model import TextModel
from chiasm_decoder.sequence import Chunk


@dataclass(frozen=True)
class Batch:
    embeddings: Tensor  # [tokens, width]
    positions: Tensor  # [tokens]
    views: list[View]  # for each kind of layer
    wanted: np.ndarray  # the tokens whose logits are sampled from


def build_batch(model: TextModel, chunks: list[Chunk]) -> Batch:
    upload = model.backend.upload
    tokens = [token for chunk in chunks for token in chunk.sequence.tokens[chunk.start : chunk.end]]
    embeddings = model.embed(upload(np.array(tokens, np.int64)))
    lengths = [chunk.end - chunk.start for chunk in chunks]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    places = np.concatenate([np.arange(chunk.start, chunk.end, dtype=np.int32) for chunk in chunks])
    last = places + 1
    for chunk, offset in zip(chunks, starts, strict=False):
        for span in chunk.sequence.spans_within(chunk.start, chunk.end):
            start, end = max(span.position, chunk.start), min(span.end, chunk.end)
            target = slice(offset + start - chunk.start, offset + end - chunk.start)
            first_row = span.first_row + start - span.position
            embeddings[target] = upload(chunk.sequence.rows[span.tile][first_row : first_row + end - start])
            if span.bidirectional:
                last[target] = end

    owners = np.repeat(np.arange(len(chunks)), lengths)
    views = []
    for index, kind in enumerate(model.shape.kinds):
        lists = [chunk.sequence.tables[index] for chunk in chunks]
        tables = np.zeros((len(chunks), max(map(len, lists))), np.int32)
        for row, table in zip(tables, lists, strict=True):
            row[: len(table)] = table
        slots = tables[owners, places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
        first = np.maximum(places - kind.window + 1, 0) if kind.window else np.zeros_like(places)
        views.append(View(starts, tables, slots, first, last))
    wanted = starts[1:][[chunk.samples for chunk in chunks]] - 1
    return Batch(embeddings, upload(places), views, wanted)
