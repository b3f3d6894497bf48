"""Runs the tower's forward pass on a batch of tiles, and serialises their embeddings."""

import threading
import time
from collections.abc import Sequence
from contextvars import copy_context

import torch
from prometheus_client import Counter

from chiasm_core.compute.backend import after_operation
from chiasm_core.compute.embedding_bytes import dump_embeddings
from chiasm_core.compute.gpu.download import Downloads
from chiasm_core.errors import DeviceLost
from chiasm_core.protocol.messages import Tile
from chiasm_encoder.loading import Towers

ENCODED = Counter("chiasm_encoder_tiles_encoded", "Tiles that went through the vision tower.")
BATCHES = Counter("chiasm_encoder_batches", "Forward passes of the vision tower.")
BUSY = Counter("chiasm_encoder_busy_seconds", "Time spent in the vision tower.")


class Passes:
    """Callable from `at_once` threads. On a GPU, one launches a batch while the other downloads the last."""

    def __init__(self, towers: Towers) -> None:
        self.towers = towers
        self.downloads = Downloads(towers.backend) if towers.backend.device.type == "cuda" else None
        self.launching = threading.Lock()  # a tower's graphs share their buffers
        self.counting = threading.Lock()
        self.busy_until = 0.0

    @property
    def at_once(self) -> int:
        return 2 if self.downloads else 1

    def __call__(self, tiles: Sequence[Tile], adapter: str) -> list[bytes]:
        started = time.perf_counter()
        try:
            entries = self._run(tiles, adapter)
        except Exception as error:
            if isinstance(error, torch.AcceleratorError) or self.towers.backend.is_lost():
                raise DeviceLost from error
            raise
        with self.counting:  # time in which two passes overlap is counted once
            since, self.busy_until = max(started, self.busy_until), time.perf_counter()
            BUSY.inc(self.busy_until - since)
        BATCHES.inc()
        ENCODED.inc(len(tiles))
        return entries

    def run_pausable(self, tiles: Sequence[Tile], adapter: str, may_run: threading.Event) -> list[bytes]:
        """A pass on a CPU that lets others run, between two of its operations, while `may_run` is clear."""

        def pause() -> None:
            while not may_run.is_set():
                self.launching.release()
                may_run.wait()
                self.launching.acquire()

        context = copy_context()
        context.run(after_operation.set, pause)
        return context.run(self, tiles, adapter)

    def _run(self, tiles: Sequence[Tile], adapter: str) -> list[bytes]:
        with self.launching:
            embeddings = self.towers.encoders[adapter](tiles)
            results = [torch.stack([part.isfinite().all() for part in embeddings]), *embeddings]
            arrived = self.downloads.start(results) if self.downloads else lambda: results
        finite, *embeddings = arrived()
        if not finite.all():
            raise OverflowError(f"the tower's output is not finite in {self.towers.backend.dtype_name}")
        return [dump_embeddings(part) for part in embeddings]
