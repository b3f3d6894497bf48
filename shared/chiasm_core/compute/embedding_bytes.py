"""A tile's rows between a tensor and the bytes that the wire and the store hold."""

import torch
from torch import Tensor

from chiasm_core.protocol.rows import HEADER

DTYPES = {b"float32": torch.float32, b"float16": torch.float16, b"bfloat16": torch.bfloat16}


def dump_embeddings(rows: Tensor) -> bytes:
    header = HEADER.pack(str(rows.dtype).removeprefix("torch.").encode(), *rows.shape)
    return header + rows.contiguous().cpu().view(torch.uint8).numpy().data


def load_embeddings(data: Tensor) -> Tensor | None:
    """[rows, width] in the memory of `data`, which holds bytes, or None if they are anything else."""
    if len(data) < HEADER.size:
        return None
    name, count, width = HEADER.unpack(data[: HEADER.size].numpy().data)
    dtype = DTYPES.get(name.rstrip(b"\0"))
    if not dtype or len(data) != HEADER.size + count * width * dtype.itemsize:
        return None
    return data[HEADER.size :].view(dtype).view(count, width)
