"""Chooses the pages in which a model's KV cache groups and recurrent states share a GPU's memory."""

import math
from collections import Counter

from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.cache.capacity import PageFormat, PageLayout
from chiasm_decoder.model.shapes import Architecture, AttentionShape

STATES = -1  # in place of a KV cache group's index


def page_layout(shape: Architecture, itemsize: int) -> PageLayout | None:
    """The smallest page that holds a block of any pool, in as many pages as int32 slot ids can address.

    None if the model has only one pool, a pool whose layers differ in size, or index keys.
    """
    if shape.indexer:
        return None
    tensors: Counter[tuple[int, int]] = Counter()  # by pool, and the bytes that one block has in a tensor
    for mixer in (layer.mixer for layer in shape.layers if not layer.shares_kv):
        if isinstance(mixer, AttentionShape):
            tensors[mixer.group, BLOCK_TOKENS * mixer.kv_heads * mixer.head_dim * itemsize] += 2
        else:
            tensors[STATES, 4 * mixer.value_width * mixer.key_dim] += 1
    groups = range(len(shape.kv_cache_groups))
    if len(tensors) < 2 or sorted(pool for pool, _ in tensors) != [STATES] * shape.recurrent + [*groups]:
        return None
    unit = math.lcm(*(size for _, size in tensors))
    page = unit * math.ceil(max(size * count for (_, size), count in tensors.items()) / unit)
    formats = {
        pool: PageFormat(page // (size * count), page // size) for (pool, size), count in tensors.items()
    }
    history = 4 * formats[STATES].stride * (x.conv_width - 1) * x.channels if (x := shape.delta_net) else 0
    most = (2**31 - 1) // (BLOCK_TOKENS * max(format.stride for format in formats.values()))
    return PageLayout(most, page, history, [formats[group] for group in groups], formats.get(STATES))
