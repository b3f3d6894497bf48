"""Measures this machine's memory read bandwidth, which limits the decode speed of one stream.

torch's own reductions can fall well short of it, so the loops are in C, and the fastest one counts.
"""

import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from chiasm_core.machine import usable_cores

SIZE = 2**30  # far more than any cache holds
PASSES = 24
LOOPS = ("read_1", "read_2", "read_4")
SOURCE = r"""
typedef long line __attribute__((vector_size(64), aligned(1)));
#define READ(runs)                                                    \
  long read_##runs(const line *memory, long bytes) {                  \
    long length = bytes / sizeof(line) / runs;                        \
    line all = {0};                                                   \
    for (long i = 0; i < length; i++)                                 \
      for (int run = 0; run < runs; run++) {                          \
        __builtin_prefetch(memory + run * length + i + 32, 0, 2);     \
        all ^= memory[run * length + i];                              \
      }                                                               \
    return all[0] ^ all[1] ^ all[2] ^ all[3] ^ all[4] ^ all[5] ^ all[6] ^ all[7]; \
  }
READ(1) READ(2) READ(4)
"""


def compiled() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "read.so")
        command = [os.environ.get("CC", "cc"), "-O3", "-march=native", "-shared", "-fPIC", "-xc", "-"]
        subprocess.run([*command, "-o", target], input=SOURCE, text=True, check=True)
        return ctypes.CDLL(str(target))


class Bandwidth:
    """Allocates in advance, to measure right beside a trial: a shared host's bandwidth keeps changing."""

    def __init__(self) -> None:
        self.library = compiled()
        self.parts = np.array_split(np.ones(SIZE, np.uint8), usable_cores())

    def measure(self) -> float:
        """The read bandwidth in bytes per second, with every core reading."""
        rates = []
        with ThreadPoolExecutor(len(self.parts)) as threads:
            for loop in LOOPS:
                started = time.perf_counter()
                list(threads.map(partial(self._read, loop), self.parts))
                rates.append(PASSES * SIZE / (time.perf_counter() - started))
        return max(rates)

    def _read(self, loop: str, part: np.ndarray) -> None:
        for _ in range(PASSES):
            self.library[loop](ctypes.c_void_p(part.ctypes.data), ctypes.c_long(part.nbytes))
