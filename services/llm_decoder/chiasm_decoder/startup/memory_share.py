"""How much of its device's memory a decoder replica may take."""

from pathlib import Path

import torch
from filelock import FileLock

from chiasm_core.compute.backend import choose_device
from chiasm_core.settings import DecoderSettings

PROCESS_BYTES = 512 * 2**20  # about what a CUDA context takes, with cuBLAS and its loaded kernels
MIN_HEADROOM = 768 * 2**20  # for what no profile sees: fragmentation, and kernels that load later


def usable_memory(free: int, weights: int, settings: DecoderSettings, on_gpu: bool) -> int:
    """The part of `free` for the weights, the step and the caches.

    Where the weights take most of a GPU, a tenth of it is too much to leave unused. So the default then
    leaves a quarter of what the weights leave. Parallel workers keep the tenth, for NCCL's buffers.
    """
    if settings.memory_bytes:
        return min(settings.memory_bytes, free)
    usable = free * settings.memory_fraction
    if on_gpu and settings.workers == 1 and "memory_fraction" not in settings.model_fields_set:
        usable = max(usable, free - max(MIN_HEADROOM, (free - weights) / 4))
    return int(usable)


def share_of(free: int, replicas: int) -> int:
    """One replica's part of the memory that is free on a GPU after the first has made its CUDA context."""
    return (free - (replicas - 1) * PROCESS_BYTES) // replicas


def lasting_share(device_name: str, replicas: int, folder: Path) -> int:
    """This replica's part of a GPU that `replicas` share. They all give the same `folder`.

    The first to start records what is free, before any has loaded its weights. So a replica that starts
    later, or replaces one that died, gets the same part, and not a part of what the others have left.
    """
    device = torch.device("cuda", choose_device(device_name).index or 0)
    record = folder / str(torch.cuda.get_device_properties(device).uuid)  # Ray shows each GPU as cuda:0
    with FileLock(record.with_suffix(".lock")):
        if not record.exists():
            record.write_text(str(torch.cuda.mem_get_info(device)[0]))
        return share_of(int(record.read_text()), replicas)
