"""The pooler, which takes the sampler's place for an embedding or reranking model."""

from collections.abc import Callable

import numpy as np
import torch

from chiasm_decoder.runner.forward import Logits
from chiasm_decoder.runner.sampling.device import download
from chiasm_decoder.scheduling.sequence import Chunk


def pool(
    chunks: list[Chunk], outputs: Logits, ends: dict[Chunk, int]
) -> Callable[[], dict[Chunk, np.ndarray]]:
    """Launches the copy of each chunk's vectors to the host, and returns a function that waits for them.

    `outputs` has a row for each position in a chunk's `scored`, and `ends` has the row after a chunk's last.
    For mean pooling, a chunk gives one row: its share of the mean.
    """
    rows = {}
    for chunk in chunks:
        if chunk.scored and (pooling := chunk.sequence.request.pooling):
            own = torch.as_tensor(outputs[ends[chunk] - len(chunk.scored) : ends[chunk]]).float()
            rows[chunk] = own.sum(0, True) / chunk.sequence.prompt_length if pooling.method == "mean" else own
    # Joining copies the rows, which the next step overwrites. With none, this still waits for the step's end.
    on_host = download(
        torch.cat(list(rows.values())) if rows else torch.as_tensor(outputs).new_zeros(1).float()
    )
    bounds = np.cumsum([len(own) for own in rows.values()], dtype=int)
    pooling_chunks = list(rows)
    return lambda: dict(zip(pooling_chunks, np.split(on_host(), bounds), strict=False))
