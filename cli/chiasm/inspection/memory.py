"""Estimates the memory of a model's weights and KV cache, with the code that sizes the services."""

from dataclasses import dataclass, replace

import torch

from chiasm.inspection.options import InspectSettings
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_decoder.model.shapes import Architecture
from chiasm_decoder.parallel.partition import Partition
from chiasm_decoder.startup.pools import Limits, Pools


@dataclass(frozen=True)
class Machine:
    backend: Backend
    memory: int  # free bytes on one device
    is_this_one: bool  # or a hypothetical one, described by --memory

    @property
    def on_gpu(self) -> bool:
        return self.backend.device.type == "cuda"

    def __str__(self) -> str:
        device = f"a {'GPU' if self.on_gpu else 'CPU'} in {self.backend.dtype_name}"
        return f"{device}, with {show_bytes(self.memory)}{' free here' if self.is_this_one else ''}"


def machine_of(checkpoint: Checkpoint, settings: InspectSettings) -> Machine:
    if settings.memory and settings.device != "cpu":
        dtype = getattr(torch, "bfloat16" if settings.dtype == "auto" else settings.dtype)
        return Machine(Backend(torch.device("cuda"), dtype), settings.memory, is_this_one=False)
    backend = choose_backend(
        settings.device, settings.dtype, settings.kernels, settings.threads, checkpoint.dtype
    )
    return Machine(backend, settings.memory or backend.free_memory(), is_this_one=not settings.memory)


def describe_memory(
    checkpoint: Checkpoint, shape: Architecture, settings: InspectSettings, machine: Machine
) -> dict[str, str]:
    backend, quantization = machine.backend, settings.quantization
    if quantization == "fp8" and machine.on_gpu and not machine.is_this_one:
        quantization = "int8"  # the same size, and there is no GPU to ask whether it supports fp8
    implied = replace(checkpoint, dummy=True)  # its weights are listed from the config, not from files
    tower = Weights(implied, "vision", backend, quantization if settings.quantize_tower else None)
    partition = Partition(shape, settings.tensor_parallel_size, settings.pipeline_parallel_size, rank=0)
    text = Weights(implied, "text", backend, quantization, partition.shard)
    text.skip(*partition.other_stages_layers)
    # The tower shares the device. On a CPU, so do all the workers and replicas.
    sharing = 1 if machine.on_gpu else settings.workers * settings.decoders
    budget = int(max(0, machine.memory - tower.loaded_bytes()) * settings.memory_fraction / sharing)
    left, limits = budget - text.loaded_bytes(), Limits.of(checkpoint, settings)
    pools = Pools(partition.shape, text.backend.cache_dtype.itemsize, machine.on_gpu, limits, left)
    each = f" on each of {settings.workers} workers" if settings.workers > 1 else ""
    lines = {
        "Weights": f"{show_bytes(text.loaded_bytes())} of text model{each}, "
        f"and {show_bytes(tower.loaded_bytes())} of tower",
        "A token": token_cost(pools) + each,
    }
    if pools.slot_bytes:
        lines["A state"] = f"{show_bytes(pools.slot_bytes)}{each}, for each sequence and each snapshot"

    try:
        text.check_fits(budget)
        capacity = pools.divide(left, working=0)
    except SetupError as error:
        return lines | {"Fits": f"no. {error}"}
    return lines | {
        "Fits": f"yes, with a context of {capacity.context:,} tokens, a KV pool of "
        f"{max(capacity.pool_sizes) * BLOCK_TOKENS:,} and {capacity.max_sequences} sequences at once, "
        "less what a step and the tower's batch are measured to need at start"
    }


def token_cost(pools: Pools) -> str:
    """The KV cache of one token and of a full context, in which sliding layers keep only their window."""
    first = pools.kv_bytes([1] * len(pools.shape.kv_cache_groups)) / BLOCK_TOKENS
    context = pools.limits.context
    whole = show_bytes(pools.kv_bytes(pools.sizes(context)))
    return f"{first / 2**10:.4g} KiB of KV cache, and a context of {context:,} takes {whole}"
