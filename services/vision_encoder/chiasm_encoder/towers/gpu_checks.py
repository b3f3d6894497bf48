"""Startup checks on a GPU: a tower's attention kernel and its CUDA graphs must agree with plain torch."""

from dataclasses import replace

import numpy as np
import torch

from chiasm_core.compute.attention import attend_within
from chiasm_core.compute.kernel_check import checking, require_close
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.towers import Encoder

LENGTHS = [70, 1, 131, 16]


def check_attention(encoder: Encoder) -> None:
    """Tunes and checks the variable-length kernel, which runs every batch that no CUDA graph does."""
    if not hasattr(encoder.vision, "num_attention_heads"):
        return
    with checking("the tower's attention"):
        backend, heads = encoder.backend, encoder.vision.num_attention_heads
        width = getattr(encoder.vision, "embed_dim", encoder.vision.hidden_size)  # as Qwen2-VL names it
        shape = sum(LENGTHS), 3, heads, width // heads
        qkv = backend.to_device(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
        expected = attend_within(replace(backend, triton=False), qkv, LENGTHS)
        require_close(attend_within(backend, qkv, LENGTHS), expected)


def record_and_check(encoder: Encoder, size: tuple[int, int], max_tiles: int) -> None:
    """Captures and checks a fixed-shape tower's CUDA graphs, for batches of up to `max_tiles` tiles."""
    if not encoder.tower.fixed_shape:
        return
    with checking("the tower's graphs"):
        encoder.capture_graphs(size, max_tiles)
        assert encoder.graphs
        random = np.random.default_rng(0)
        for count in encoder.graphs.replays:
            tiles = [Tile(*size, random.bytes(size[0] * size[1] * 3)) for _ in range(count)]
            require_close(torch.stack(encoder(tiles)), torch.stack(encoder.without_graph(tiles)))
