"""A few steps of every sort, given straight to a runner."""

import numpy as np
import torch

from chiasm_core.protocol.messages import SamplingParams, Span
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.scheduling.sequence import Chunk, Sequence


def sequence(model, length, blocks):
    tokens = np.random.default_rng(length).integers(model.shape.vocabulary, size=length).tolist()
    return Sequence(
        "", tokens, length, [], SamplingParams(1), [], tables=[blocks] * len(model.shape.kv_cache_groups)
    )


@torch.inference_mode()
def logits(model, runner):
    """Of four steps: one that samples nothing, prompts with images, and next tokens without and with a draft.

    The short prompt ends in its image.
    """
    shape = model.shape
    long, short = sequence(model, 62, [3, 0, 2, 5]), sequence(model, 5, [1])
    rows = torch.randn(31, shape.embedding_width, generator=torch.Generator().manual_seed(0))
    long.spans = [Span(15, "tile", 1, 30, len(shape.kv_cache_groups) > 1, (5, 6) if shape.mrope else None)]
    short.spans = [Span(1, "tile", 0, 4, False, (2, 2) if shape.mrope else None)]
    long.rows["tile"] = short.rows["tile"] = rows
    long.adapter = model.adapters[-1]
    steps = [
        [Chunk(long, 0, 10, state_out=0)],
        [Chunk(long, 10, 60, state_in=0, state_out=1), Chunk(short, 0, 5, state_out=3)],
        [Chunk(long, 60, 61, state_in=1, state_out=2)],
        [Chunk(long, 61, 62, (4, 5), state_in=2, state_out=0)],
    ]
    return np.concatenate([torch.as_tensor(runner(build_batch(model, step))).cpu().clone() for step in steps])
