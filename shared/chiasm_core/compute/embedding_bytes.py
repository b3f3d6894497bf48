"""Converts a tile's embeddings between a tensor and the bytes that are sent and cached."""

import torch
from torch import Tensor

from chiasm_core.protocol.rows import HEADER

DTYPES = {b"float32": torch.float32, b"float16": torch.float16, b"bfloat16": torch.bfloat16}


def dump_embeddings(embeddings: Tensor) -> bytes:
    header = HEADER.pack(str(embeddings.dtype).removeprefix("torch.").encode(), *embeddings.shape)
    return header + embeddings.contiguous().cpu().view(torch.uint8).numpy().data


def load_embeddings(data: Tensor) -> Tensor | None:
    """A [tokens, width] view of the uint8 tensor `data`, or None if it does not hold embeddings."""
    if len(data) < HEADER.size:
        return None
    name, count, width = HEADER.unpack(data[: HEADER.size].numpy().data)
    dtype = DTYPES.get(name.rstrip(b"\0"))
    if not dtype or len(data) != HEADER.size + count * width * dtype.itemsize:
        return None
    return data[HEADER.size :].view(dtype).view(count, width)
