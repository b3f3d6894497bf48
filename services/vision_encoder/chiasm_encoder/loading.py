"""Loads the vision tower, sizes its batches and checks its GPU kernels."""

import gc
import logging
import math
from dataclasses import dataclass

import torch

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.kernel_check import CheckFailed
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_core.families.cpu_bound import CPU_MAX_PIXELS
from chiasm_core.families.geometry import Geometry
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import EncoderSettings
from chiasm_encoder.batcher import BatchLimit
from chiasm_encoder.sizing import largest_usable_tile, reserve, size_batch
from chiasm_encoder.towers import Encoder, load_encoders
from chiasm_encoder.towers.gpu_checks import check_attention, record_and_check

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Towers:
    """The loaded vision tower, with one variant for each adapter that changes it."""

    checkpoint: Checkpoint
    geometry: Geometry
    backend: Backend
    precision: str
    encoders: dict[str, Encoder]  # by adapter fingerprint, with "" for the base model
    batch: BatchLimit


def load_towers(settings: EncoderSettings) -> Towers:
    """Loads the towers, and loads them again in plain torch if a GPU kernel or graph fails its check."""
    try:
        return load_and_check(settings)
    except CheckFailed as error:
        log.warning("%s Using plain torch, which is slower.", error)
    gc.collect()
    torch.cuda.empty_cache()  # so that the first attempt's memory counts as free
    return load_and_check(settings.model_copy(update={"kernels": False}))


def load_and_check(settings: EncoderSettings) -> Towers:
    checkpoint = open_checkpoint(settings)
    if not family_of(checkpoint).tower:
        raise SetupError(f"The model {checkpoint.name} reads only text, so it needs no encoder.")
    geometry = load_geometry(checkpoint, settings.mm_processor_kwargs)
    quantization = settings.quantization if settings.quantize_tower else None
    backend = choose_backend(
        settings.device, settings.dtype, settings.kernels, settings.threads, checkpoint.dtype
    )
    adapters = [adapter for adapter in open_adapters(settings.lora) if adapter.touches("vision")]
    weights = Weights(checkpoint, "vision", backend, quantization)
    weights.check_fits(int(backend.free_memory() * settings.memory_fraction))
    encoders = load_encoders(weights, geometry, adapters)
    encoder, largest = encoders[""], largest_usable_tile(geometry, checkpoint.context(settings.max_model_len))
    if backend.triton:  # before sizing, since autotuning takes memory that no batch will
        check_attention(encoder)
        torch.cuda.empty_cache()
    budget = int(backend.free_memory() * settings.memory_fraction)
    limit = size_batch(encoder, geometry, largest, budget, settings.max_batch_tiles)
    if backend.triton:
        record_and_check(encoder, largest, limit.tiles)
    reserve(encoder, largest, limit)
    log.info("Loaded the tower (%s); %d tiles or %d pixels a batch.", weights, limit.tiles, limit.pixels)
    if backend.device.type == "cpu" and math.prod(largest) > 2 * CPU_MAX_PIXELS:
        log.warning(
            "A tile may have %d pixels, which takes a CPU many minutes. --mm-processor-kwargs can bound it.",
            math.prod(largest),
        )
    return Towers(checkpoint, geometry, backend, weights.precision, encoders, limit)
