"""Converts a tile's embeddings between a tensor and the bytes that are sent and cached."""

import torch
from torch import Tensor

from chiasm_core.protocol.messages import EMBEDDINGS_HEADER

DTYPES = {b"float32": torch.float32, b"float16": torch.float16, b"bfloat16": torch.bfloat16}


def dump_embeddings(embeddings: Tensor) -> bytes:
    header = EMBEDDINGS_HEADER.pack(str(embeddings.dtype).removeprefix("torch.").encode(), *embeddings.shape)
    return header + embeddings.contiguous().cpu().view(torch.uint8).numpy().data


def load_embeddings(data: Tensor) -> Tensor | None:
    """A [tokens, width] view of the uint8 tensor `data`, or None if it does not hold embeddings."""
    if len(data) < EMBEDDINGS_HEADER.size:
        return None
    name, count, width = EMBEDDINGS_HEADER.unpack(data[: EMBEDDINGS_HEADER.size].numpy().data)
    dtype = DTYPES.get(name.rstrip(b"\0"))
    if not dtype or len(data) != EMBEDDINGS_HEADER.size + count * width * dtype.itemsize:
        return None
    return data[EMBEDDINGS_HEADER.size :].view(dtype).view(count, width)
