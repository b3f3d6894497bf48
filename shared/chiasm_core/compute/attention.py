"""Bidirectional attention for the vision towers, and the KV cache layout of the C attention kernel."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu import native
from chiasm_core.compute.cpu.memory import in_huge_pages
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

CPU_QUERIES = 2048  # per call of torch's attention, so that a large tile does not look like a stall
in_tower_graph = ContextVar("in_tower_graph", default=False)


@contextmanager
def tower_graph() -> Iterator[None]:
    """For capturing a tower whose tiles have one size. Its attention is then torch's, which uploads nothing.

    Only here may torch use cuDNN, since the plan that cuDNN builds for each shape is built at startup.
    """
    kernels = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    token = in_tower_graph.set(True)
    try:
        with sdpa_kernel([*kernels, SDPBackend.MATH]):
            yield
    finally:
        in_tower_graph.reset(token)


def native_kv_cache(backend: Backend, blocks: int, kv_heads: int, dim: int) -> tuple[Tensor, Tensor]:
    """One layer's KV cache in the C kernel's layout. Its pages take memory only once they are written."""
    assert backend.kernels
    panel, dtype = 2 * backend.kernels.lanes(), backend.cache_dtype
    depth = dim + -dim % (4 // dtype.itemsize)  # keys fill whole 32-bit words
    sizes = [blocks * kv_heads * BLOCK_TOKENS * width for width in (depth, dim + -dim % panel)]
    keys, values = in_huge_pages(sum(sizes) * dtype.itemsize).view(dtype).split(sizes)
    return keys.view(blocks, kv_heads, depth, -1), values.view(blocks, kv_heads, -1, BLOCK_TOKENS, panel)


def attend_in_torch(backend: Backend, qkv: Tensor) -> Tensor:
    """torch's attention: [sequences, tokens, 3, heads, dim] → [sequences, tokens, heads, dim]."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    at_once = CPU_QUERIES if backend.device.type == "cpu" else qkv.shape[1]
    mixed = []
    for some in queries.split(at_once, 2):
        mixed.append(F.scaled_dot_product_attention(some, keys, values).transpose(1, 2))
        backend.heartbeat.beat()
    return mixed[0] if len(mixed) == 1 else torch.cat(mixed, 1)


def attend_plainly(backend: Backend, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
    """`attend_within` in plain torch, which takes equal lengths in one call."""
    same = len(set(lengths)) == 1
    runs = [qkv.unflatten(0, (len(lengths), -1))] if same else qkv[None].split(list(lengths), 1)
    parts = [attend_in_torch(backend, run).flatten(0, 1).flatten(1) for run in runs]
    return parts[0] if same else torch.cat(parts)


def attend_within(backend: Backend, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
    """Bidirectional attention within each of the concatenated sequences whose `lengths` are given.

    qkv is [tokens, 3, heads, dim], and the result is [tokens, heads * dim].
    """
    tokens, _, heads, dim = qkv.shape
    if sum(lengths) != tokens:
        raise ValueError(f"The lengths add up to {sum(lengths)} tokens, and qkv has {tokens}.")
    if backend.triton and not in_tower_graph.get():
        from chiasm_core.compute.gpu.tower_attention import kernel_for  # CPU installs have no Triton

        return kernel_for(backend, heads, dim, attend_plainly)(backend, qkv.contiguous(), tuple(lengths))
    if backend.kernels is None:
        return attend_plainly(backend, qkv, lengths)

    if not backend.low_precision_matmul:
        return attend_through_cache(backend, qkv, lengths)
    counts = torch.tensor(lengths, dtype=torch.int32)
    qkv, out = qkv.contiguous(), torch.empty(tokens, heads * dim)
    pointers = map(native.pointer, (qkv, out, counts))
    backend.kernels.tower_attention(*pointers, len(counts), heads, dim, backend.int8_matmul)
    return out


def attend_through_cache(backend: Backend, qkv: Tensor, lengths: Sequence[int]) -> Tensor:
    """`attend_within` on the text model's paged attention kernel, through a temporary KV cache."""
    assert backend.kernels
    tokens, _, heads, dim = qkv.shape
    width = -(-max(lengths) // BLOCK_TOKENS)
    metadata = AttentionMetadata(
        query_starts=np.cumsum([0, *lengths], dtype=np.int32),
        block_tables=np.arange(len(lengths) * width, dtype=np.int32).reshape(-1, width),
        slot_mapping=np.concatenate(
            [np.arange(n, dtype=np.int32) + run * width * BLOCK_TOKENS for run, n in enumerate(lengths)]
        ),
        key_starts=np.zeros(tokens, np.int32),
        key_ends=np.repeat(lengths, lengths).astype(np.int32),
    )
    keys, values = native_kv_cache(backend, metadata.block_tables.size, heads, dim)
    layer = native.Attention(keys.data_ptr(), values.data_ptr(), heads, heads, dim, dim**-0.5)
    layer.paired = keys.dtype == torch.bfloat16
    qkv, out = qkv.contiguous(), torch.empty(tokens, heads * dim)
    backend.kernels.attention(
        ctypes.byref(layer), ctypes.byref(metadata.for_kernels()), qkv.data_ptr(), out.data_ptr()
    )
    return out
