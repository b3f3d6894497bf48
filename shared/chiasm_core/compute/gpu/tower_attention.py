"""Autotunes a tower's attention over tiles of any lengths: PyTorch's variable-length kernel, or Triton's."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu import triton_attention
from chiasm_core.compute.gpu.attention_plan import flash_takes, prefill_tiles
from chiasm_core.compute.gpu.device_metadata import DeviceMetadata, upload_metadata
from chiasm_core.compute.gpu.triton_attention import Tile, default_tile
from chiasm_core.compute.gpu.tuning import can_time, fastest, noise
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

# From a backend, qkv of [tokens, 3, heads, dim] and the tiles' lengths, to [tokens, heads * dim].
Kernel = Callable[[Backend, Tensor, tuple[int, ...]], Tensor]

LENGTHS = (4800, 1, 131, 1024)  # of the timed tiles. The first is a photo of 1280 x 960 in patches of 16.


@lru_cache(2)  # a tower's layers use at most two sets of lengths: whole tiles, and windows
def as_paged(backend: Backend, lengths: tuple[int, ...], job_tokens: int) -> DeviceMetadata:
    """Treats concatenated sequences as a paged cache whose blocks are in order."""
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    slots = np.arange(starts[-1], dtype=np.int32)
    tables = np.tile(slots[::BLOCK_TOKENS] // BLOCK_TOKENS, (len(lengths), 1))
    metadata = AttentionMetadata(
        starts, tables, slots, np.repeat(starts[:-1], lengths), np.repeat(starts[1:], lengths)
    )
    return upload_metadata(backend, metadata, job_tokens)


def in_triton(backend: Backend, qkv: Tensor, lengths: tuple[int, ...], tile: Tile) -> Tensor:
    (queries, keys, values), metadata = qkv.unbind(1), as_paged(backend, lengths, tile.tokens)
    return triton_attention.attend(queries, keys, values, metadata, qkv.shape[-1] ** -0.5, prefill_tile=tile)


@lru_cache(2)
def tile_starts(backend: Backend, lengths: tuple[int, ...]) -> Tensor:
    return backend.upload(np.cumsum([0, *lengths], dtype=np.int32))


def in_torch(backend: Backend, qkv: Tensor, lengths: tuple[int, ...]) -> Tensor:
    """FlashAttention, which pads a head of 72 to 96 where Triton needs 128."""
    from torch.nn.attention.varlen import varlen_attn  # here, so that an older torch only loses a candidate

    (queries, keys, values), starts = qkv.unbind(1), tile_starts(backend, lengths)
    mixed = varlen_attn(queries, keys, values, starts, starts, max(lengths), max(lengths))
    assert isinstance(mixed, Tensor)
    return mixed.flatten(1)


@cache
def kernel_for(backend: Backend, heads: int, dim: int, in_plain_torch: Kernel) -> Kernel:
    default = default_tile(1, dim, backend.dtype)
    if not can_time(backend):
        return partial(in_triton, tile=default)
    found: dict[str, Kernel] = {str(tile): partial(in_triton, tile=tile) for tile in prefill_tiles(default)}
    if flash_takes(backend, dim):
        found["PyTorch's varlen_attn"] = in_torch
    qkv = noise(backend, sum(LENGTHS), 3, heads, dim)
    qkv[:, 0] *= 4  # which makes the softmax so sharp that one missed key shows in the result
    works = {name: partial(kernel, backend, qkv, LENGTHS) for name, kernel in found.items()}
    task = f"a tower's attention with {heads} heads of {dim}"
    chosen = fastest(backend, task, works, in_plain_torch(backend, qkv, LENGTHS))
    return found[chosen] if chosen else in_plain_torch
