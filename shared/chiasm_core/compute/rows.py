"""A tile's rows as bytes, for the wire and the store."""

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor


def dump_rows(rows: Tensor) -> bytes:
    return safetensors.torch.save({"rows": rows.contiguous().cpu()})


def load_rows(data: bytes, width: int) -> Tensor | None:
    """[rows, width], or None if `data` is anything else."""
    try:
        rows = safetensors.torch.load(data)["rows"]
    except (SafetensorError, KeyError):
        return None
    fits = rows.ndim == 2 and rows.shape[1] == width and rows.is_floating_point()
    return rows if fits and rows.isfinite().all() else None
