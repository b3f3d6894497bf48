"""Measures the devices and the weights of several models, to give each decoder its device and memory."""

from collections.abc import Sequence

import torch

from chiasm_core.compute.backend import choose_backend, choose_device
from chiasm_core.loader import open_checkpoint
from chiasm_core.served_models import naming_the_model
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.placement import Demand, place
from chiasm_decoder.startup.loading import open_weights


def devices_for(settings: DecoderSettings) -> tuple[str, ...]:
    device = choose_device(settings.device)
    if device.type == "cuda" and device.index is None:
        return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return (str(device),)


def plan_replicas(
    models: Sequence[DecoderSettings], own_fractions: Sequence[bool], fraction: float
) -> list[DecoderSettings]:
    """The settings of each replica. `own_fractions` says which models have their own --memory-fraction.

    Run this in a process that then exits, since it creates a CUDA context on every GPU. A replica keeps its
    --memory-bytes when it is replaced, so it gets the same memory whatever else is free at that moment.
    """
    demands, replicas = [], []
    for number, (settings, has_fraction) in enumerate(zip(models, own_fractions, strict=True)):
        with naming_the_model(settings.model, True):
            weights = open_weights(open_checkpoint(settings), settings).loaded_bytes()
        own = settings.memory_fraction if has_fraction else None
        demands += [Demand(number, weights, devices_for(settings), own)] * settings.decoders
        replicas += [(settings, settings.port + index) for index in range(settings.decoders)]
    devices = {device for demand in demands for device in demand.devices}
    free = {device: choose_backend(device, kernels=False).free_memory() for device in devices}
    return [
        settings.model_copy(
            update={
                "decoders": 1,
                "port": port,
                "device": device,
                "memory_bytes": settings.memory_bytes or size // settings.workers,
            }
        )
        for (settings, port), (device, size) in zip(replicas, place(demands, free, fraction), strict=True)
    ]
