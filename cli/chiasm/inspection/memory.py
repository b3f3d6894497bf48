"""Plans a device's memory from a model's config, with the code that sizes the services at their start."""

import math
from dataclasses import dataclass, replace

import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_core.families.cpu_bound import cpu_bound, default_bound
from chiasm_core.machine import show_bytes
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.settings import ServeSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.parallel.partition import Partition
from chiasm_decoder.startup.memory_share import PROCESS_BYTES, share_of, usable_memory
from chiasm_decoder.startup.pools import TYPICAL_TOKENS, Limits, Pools
from chiasm_encoder.sizing import GPU_PIXELS, estimate_batch_memory

IMAGE_SHARE = 1 / 4  # of what the weights leave of a GPU, beyond which the largest image is made smaller


@dataclass(frozen=True)
class Machine:
    backend: Backend
    memory: int  # free bytes on one device, before any service has started
    is_this_one: bool  # or a hypothetical one, described by --memory
    devices: int = 1

    @property
    def on_gpu(self) -> bool:
        return self.backend.device.type == "cuda"

    def __str__(self) -> str:
        device = f"a {'GPU' if self.on_gpu else 'CPU'} in {self.backend.dtype_name}"
        return f"{device}, with {show_bytes(self.memory)}{' free here' if self.is_this_one else ''}"


def hypothetical_gpu(settings: ServeSettings, memory: int) -> Machine:
    dtype = getattr(torch, "bfloat16" if settings.dtype == "auto" else settings.dtype)
    return Machine(Backend(torch.device("cuda"), dtype), memory, is_this_one=False)


def machine_of(checkpoint: Checkpoint, settings: ServeSettings, memory: int | None) -> Machine:
    if memory and settings.device != "cpu":
        return hypothetical_gpu(settings, memory)
    backend = choose_backend(
        settings.device, settings.dtype, settings.kernels, settings.threads, checkpoint.dtype
    )
    if backend.device.type == "cuda":  # this process's own CUDA context will be gone
        devices = 1 if ":" in settings.device else torch.cuda.device_count()
        return Machine(backend, backend.free_memory() + PROCESS_BYTES, True, devices)
    return Machine(backend, memory or backend.free_memory(), is_this_one=not memory)


class MemoryPlan:
    """What `chiasm serve` would do with a machine's memory. The encoders share the first decoder's device."""

    def __init__(self, checkpoint: Checkpoint, settings: ServeSettings, machine: Machine) -> None:
        backend, quantization, on_gpu = machine.backend, settings.quantization, machine.on_gpu
        if quantization == "fp8" and on_gpu and not machine.is_this_one:
            quantization = "int8"  # the same size, and there is no GPU to ask whether it supports fp8
        implied = replace(checkpoint, dummy=True)  # its weights are listed from the config, not from files
        tower = Weights(implied, "vision", backend, quantization if settings.quantize_tower else None)
        sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
        shape, limits = read_architecture(checkpoint.config), Limits.of(checkpoint, settings)
        if checkpoint.pooling and checkpoint.pooling.bidirectional:  # a whole prompt runs in one step
            shape = replace(shape, longest_span=limits.context)
        partition = Partition(shape, *sizes, rank=0)
        text = Weights(implied, "text", backend, quantization, partition.shard)
        text.skip(*partition.other_stages_layers)
        self.checkpoint, self.settings, self.machine = checkpoint, settings, machine
        self.text_bytes, self.tower_bytes = text.loaded_bytes(), tower.loaded_bytes()

        encoders = settings.encoders if family_of(checkpoint).tower else 0
        free = machine.memory - encoders * self.tower_bytes
        self.batch_bytes = 0  # that each encoder reserves
        if on_gpu:
            replicas = math.ceil(settings.decoders / machine.devices) if settings.workers == 1 else 1
            free -= (encoders + 1) * PROCESS_BYTES
            self.image_bound = {}  # what is added to --mm-processor-kwargs
            if encoders and encoders * self._batch_bytes() > IMAGE_SHARE * (
                free - replicas * self.text_bytes
            ):
                self.image_bound = default_bound(checkpoint, settings.mm_processor_kwargs, GPU_PIXELS)
            self.batch_bytes = self._batch_bytes() if encoders else 0
            free = share_of(free - encoders * self.batch_bytes, replicas)
        else:  # all the workers and replicas share the host
            self.image_bound = cpu_bound(checkpoint, settings.mm_processor_kwargs)
            free //= settings.workers * settings.decoders
        usable = usable_memory(max(0, free), self.text_bytes, settings, on_gpu)

        room = usable - self.text_bytes
        self.pools = Pools(partition.shape, text.backend.cache_dtype.itemsize, on_gpu, limits, room)
        self.step_bytes = self.pools.estimate_working_memory(room)
        self.capacity: Capacity | None = None
        self.refusal = ""  # the start's error, if the model does not fit
        try:
            text.check_fits(usable)
            self.capacity = self.pools.divide(room, self.step_bytes)
        except SetupError as error:
            self.refusal = str(error)

    def _batch_bytes(self) -> int:
        geometry = load_geometry(self.checkpoint, self.settings.mm_processor_kwargs | self.image_bound)
        return estimate_batch_memory(
            self.checkpoint, geometry, self.settings, self.machine.backend.dtype.itemsize
        )

    def summary(self) -> dict[str, object]:
        """The fields of --json. `sequences` is how many of 1,000 tokens a decoder runs unpreempted."""
        capacity = self.capacity
        return {
            "fits": capacity is not None,
            "context": capacity.context if capacity else 0,
            "sequences": self.pools.concurrent(capacity) if capacity else 0,
            "max_sequences": capacity.max_sequences if capacity else 0,
            "max_pixels": self.image_bound.get("max_pixels"),
            "error": self.refusal or None,
        }

    def describe(self) -> dict[str, str]:
        pools, capacity, workers = self.pools, self.capacity, self.settings.workers
        each = f" on each of {workers} workers" if workers > 1 else ""
        lines = {
            "Weights": f"{show_bytes(self.text_bytes)} of text model{each}, "
            f"and {show_bytes(self.tower_bytes)} of tower",
            "A token": token_cost(pools) + each,
        }
        if pools.slot_bytes:
            lines["A state"] = f"{show_bytes(pools.slot_bytes)}{each}. A running sequence has two."
        if self.machine.on_gpu:
            lines["Working"] = (
                f"{show_bytes(self.step_bytes)} for a step{each}, "
                f"and {show_bytes(self.batch_bytes)} for the tower"
            )
        if self.image_bound:
            lines["Images"] = f"shrunk to at most {self.image_bound['max_pixels']:,} pixels"
        if not capacity:
            return lines | {"Fits": f"no. {self.refusal}"}
        return lines | {
            "Fits": f"yes, with a context of {capacity.context:,} tokens, a KV pool of "
            f"{max(capacity.pool_sizes) * BLOCK_TOKENS:,} and {pools.concurrent(capacity)} sequences of "
            f"{TYPICAL_TOKENS:,} tokens at once"
        }


def token_cost(pools: Pools) -> str:
    """The KV cache of one token and of a full context, in which sliding layers keep only their window."""
    first = pools.kv_bytes([1] * len(pools.shape.kv_cache_groups)) / BLOCK_TOKENS
    context = pools.limits.context
    whole = show_bytes(pools.kv_bytes(pools.sizes(context)))
    return f"{first / 2**10:.4g} KiB of KV cache, and a context of {context:,} takes {whole}"
