"""The pooler, which takes the sampler's place for an embedding or reranking model."""

from collections.abc import Callable

import numpy as np
import torch

from chiasm_decoder.runner.forward import Logits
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
    if not rows:
        return dict
    joined, copied = torch.cat(list(rows.values())), None  # a copy, since the next step overwrites `outputs`
    on_host = joined.to("cpu", non_blocking=True)
    if joined.is_cuda:
        (copied := torch.cuda.Event(blocking=True)).record(torch.cuda.current_stream(joined.device))
    counts = {chunk: len(own) for chunk, own in rows.items()}

    def wait() -> dict[Chunk, np.ndarray]:
        if copied:
            copied.synchronize()
        parts = on_host.split(list(counts.values()))
        return {chunk: part.numpy() for chunk, part in zip(counts, parts, strict=True)}

    return wait
