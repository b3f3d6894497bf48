"""Lays all the layers' KV caches and recurrent states over one buffer of pages. See cache/pages.py.

Each layer's cache is an ordinary contiguous tensor, so kernels know nothing of pages. It spans almost the
whole buffer, and starts one page's worth of blocks after the previous layer's. Block ids leave gaps for
the other layers (`PageFormat`), so a page is one run of bytes, and no two layers use the same part of it.
"""

import math
from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.capacity import PageFormat, PageLayout
from chiasm_decoder.model.operations import Cache
from chiasm_decoder.model.shapes import Architecture, AttentionShape


def new_paged_caches(backend: Backend, shape: Architecture, layout: PageLayout) -> list[Cache]:
    """Each layer's uninitialised cache. A layer with shared KV gets the latest one of its group."""
    buffer = torch.empty(layout.count * layout.page_bytes, dtype=torch.uint8, device=backend.device)

    def views(values: Tensor, format: PageFormat, *block: int) -> Iterator[Tensor]:
        blocks, length = values.view(-1, *block), (layout.count - 1) * format.stride + format.blocks
        return (blocks.narrow(0, first, length) for first in count(0, format.blocks))

    tensors = {
        group: views(
            buffer.view(backend.dtype), layout.groups[group], BLOCK_TOKENS, own.kv_heads, own.head_dim
        )
        for group, own in shape.attention_by_group.items()
    }
    if layout.states and (own := shape.delta_net):
        matrices = views(
            buffer.view(torch.float32), layout.states, own.value_heads, own.key_dim, own.value_dim
        )
        # A state's small convolution history has the same slot id but another size, so it lies apart.
        history_shape = own.conv_width - 1, own.channels
        size = layout.count * layout.states.stride * math.prod(history_shape)
        histories = views(buffer.new_empty(size, dtype=torch.float32), layout.states, *history_shape)

    caches: list[Cache] = []
    latest: dict[int, Cache] = {}
    for mixer in (layer.mixer for layer in shape.layers):
        if not isinstance(mixer, AttentionShape):
            caches.append((next(matrices), next(histories)))
            continue
        if not mixer.shared_kv:
            latest[mixer.group] = tuple(next(tensors[mixer.group]).flatten(0, 1) for _ in "kv")
        caches.append(latest[mixer.group])
    return caches
