"""Measures the peak memory of a piece of work, for sizing caches and batches."""

import gc
import threading
from collections.abc import Callable

import torch

from chiasm_core.compute.backend import Backend
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes


def peak_bytes(backend: Backend, work: Callable[[], object]) -> int:
    """How far `work` raises the memory in use on the device, at its peak."""
    if backend.device.type == "cuda":
        # Counts reserved and not allocated memory, since a CUDA graph's pool is idle but not free.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(backend.device)
        before, free = torch.cuda.memory_reserved(backend.device), backend.free_memory()
        try:
            work()
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"The {show_bytes(free)} left beside the weights cannot run one batch."
            ) from error
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.max_memory_reserved(backend.device) - before

    import psutil  # imported late, because on a GPU the engines need only torch and transformers

    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        work()
    finally:
        done.set()
    return int(max(*samples, process.memory_info().rss) - samples[0])
