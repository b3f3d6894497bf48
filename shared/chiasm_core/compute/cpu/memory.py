"""Memory for the C kernels, which lose much of their speed to small pages and to page faults."""

import ctypes
import math
import platform
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.cpu import native

LINE = 64
SLAB = 64 << 20
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # glibc's malloc.h


def in_huge_pages(size: int) -> Tensor:
    """Uninitialised bytes, aligned to a cache line. NumPy asks Linux for huge pages from 4 MB on."""
    memory = np.empty(size + LINE, np.uint8)
    return torch.from_numpy(memory[-native.address(memory) % LINE :][:size])


class Slabs:
    """Packs small matrices into shared slabs, to give them huge pages too. A slab is freed with its last."""

    def __init__(self) -> None:
        self.left = np.empty(0, np.uint8)
        self.lock = threading.Lock()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not 0 < size <= SLAB // 4:
            return in_huge_pages(size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
        with self.lock:
            if size > len(self.left):
                self.left = in_huge_pages(SLAB).numpy()
            taken, self.left = self.left[:size], self.left[size + -size % LINE :]
        return torch.from_numpy(taken).view(dtype).view(shape)


def keep_freed_memory() -> None:
    """Stops glibc from returning activations to the OS, and faulting them in again, at every layer.

    Call it once the model has loaded. Blocks over 32 MB, the most that glibc allows, are still returned.
    So are the holes that loading left in the heap, which can be half as large as a small model's weights.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        for option, size in {M_MMAP_THRESHOLD: 32, M_TOP_PAD: 64, M_TRIM_THRESHOLD: 256}.items():
            ctypes.CDLL(None).mallopt(option, size << 20)
