"""Makes the largest image smaller by default, where a model's weights leave little of a GPU for sequences."""

import subprocess
from dataclasses import replace

from chiasm_core.checkpoint import PARTS, Checkpoint
from chiasm_core.families.cpu_bound import CPU_MAX_PIXELS, default_bound
from chiasm_core.settings import ServeSettings

ROOMY = 12 * 2**30  # beside the weights, for each encoder. No published model's images need a bound then.
LOADED_RATIO = 1.25  # of a 16-bit or quantised checkpoint's size in memory to its files', at most
GPU_NOTICE = (
    "The weights leave little of this GPU, so images are shrunk to at most {max_pixels:,} pixels, which "
    "keeps memory for sequences. To choose another bound, give --mm-processor-kwargs '{{\"max_pixels\": N}}'."
)


def is_roomy(checkpoint: Checkpoint, settings: ServeSettings) -> bool:
    """Whether every GPU is plainly large enough. This saves the seconds that importing torch takes."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    files = {file for part in PARTS for file in checkpoint.weight_files(part)}
    if not (files and mebibytes and all(map(str.isdigit, mebibytes))) or settings.dtype == "float32":
        return False
    weights = LOADED_RATIO * settings.decoders * sum(file.stat().st_size for file in files)
    return min(map(int, mebibytes)) * 2**20 > weights + settings.encoders * ROOMY


def gpu_bound(checkpoint: Checkpoint, settings: ServeSettings) -> dict[str, int]:
    """What to add to --mm-processor-kwargs. It goes by the GPU's size, so every start gives the same."""
    may_be_bounded = default_bound(
        checkpoint, settings.mm_processor_kwargs, CPU_MAX_PIXELS
    )  # the lower bound
    if not may_be_bounded or is_roomy(checkpoint, settings):
        return {}
    import torch

    from chiasm.inspection.memory import MemoryPlan, hypothetical_gpu

    index = int(settings.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        return {}  # the services will say why
    gpu = hypothetical_gpu(settings, torch.cuda.get_device_properties(index).total_memory)
    devices = 1 if ":" in settings.device else torch.cuda.device_count()
    return MemoryPlan(checkpoint, settings, replace(gpu, devices=devices)).image_bound
