"""Runs a few steps of every kind straight through a forward pass, with no scheduler."""

import numpy as np
import torch

from chiasm_core.protocol.messages import Span
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.gpu_kernel_check import dummy_sequence


def sequence(model, length, blocks, **request_fields):
    """Its prompt depends only on its length, even where the model is one worker's shard."""
    prompt = np.random.default_rng(length).integers(model.shape.vocabulary, size=length).tolist()
    return dummy_sequence(model, length, blocks, prompt=prompt, **request_fields)


@torch.inference_mode()
def logits(model, forward):
    """The logits of four steps: a chunk that samples nothing, prefills with images, a decode, and a draft.

    The short prompt ends in its image.
    """
    shape = model.shape
    span = Span(15, "tile", 1, 30, len(shape.kv_cache_groups) > 1, (5, 6) if shape.mrope else None)
    long = sequence(model, 62, [3, 0, 2, 5], spans=[span], adapter=model.adapters[-1])
    short = sequence(model, 5, [1], spans=[Span(1, "tile", 0, 4, False, (2, 2) if shape.mrope else None)])
    image = torch.randn(31, shape.embedding_width, generator=torch.Generator().manual_seed(0))
    long.embeddings.tiles["tile"] = short.embeddings.tiles["tile"] = image
    steps = [
        [Chunk(long, 0, 10, state_out=0)],
        [Chunk(long, 10, 60, state_in=0, state_out=1), Chunk(short, 0, 5, state_out=3)],
        [Chunk(long, 60, 61, state_in=1, state_out=2)],
        [Chunk(long, 61, 62, (4, 5), state_in=2, state_out=0)],
    ]
    return np.concatenate([torch.as_tensor(forward(build_batch(model, x))).cpu().clone() for x in steps])
