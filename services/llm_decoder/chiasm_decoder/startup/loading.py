"""Loads the text model, checks its kernels and sizes its caches, to build an engine."""

import logging
from collections.abc import Callable
from dataclasses import replace

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.adapted_weights import AdaptedWeights
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.kernel_check import CheckFailed
from chiasm_core.compute.weights import Shard, Weights, whole
from chiasm_core.errors import SetupError
from chiasm_core.live_adapters import spare_slots
from chiasm_core.machine import show_bytes
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.context import AllReduce
from chiasm_decoder.model.draft_heads import load_draft_head, open_head_weights
from chiasm_decoder.model.shapes import Architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.graphs import GraphForward
from chiasm_decoder.runner.model_runner import LocalForward, new_forward
from chiasm_decoder.runner.sampling.grammar import Grammars
from chiasm_decoder.startup.gpu_kernel_check import check_graphs, check_kernels, check_sampler, in_plain_torch
from chiasm_decoder.startup.memory_share import usable_memory
from chiasm_decoder.startup.pools import Limits
from chiasm_decoder.startup.sizing import size_capacity

log = logging.getLogger(__name__)


def open_weights(
    checkpoint: Checkpoint, settings: DecoderSettings, shard: Callable[[str], Shard] = whole
) -> Weights:
    backend = choose_backend(
        settings.device, settings.dtype, settings.kernels, settings.threads, checkpoint.dtype
    )
    adapters = [adapter for adapter in open_adapters(settings.lora) if adapter.touches("text")]
    weights = Weights(checkpoint, "text", backend, settings.quantization, shard)
    if not (adapters or settings.allowed_lora_path):
        return weights
    return AdaptedWeights(weights, "text", adapters, {}, spare_slots(settings), settings.max_lora_rank)


def load_model(
    shape: Architecture, weights: Weights, settings: DecoderSettings, share: int | None = None
) -> tuple[TextModel, Capacity]:
    """`share` is this process's bytes of a device that others use too. By default, all that is free."""
    backend, limits = weights.backend, Limits.of(weights.checkpoint, settings)
    free, size = backend.free_memory(), weights.loaded_bytes()
    share = min(share or free, free)
    room = usable_memory(share, size, settings, backend.device.type == "cuda")
    if not settings.memory_bytes and room > share * settings.memory_fraction:
        log.info("The weights take most of this GPU, so --memory-fraction is %.2f.", room / share)
    weights.check_fits(room)
    if (pooling := weights.checkpoint.pooling) and pooling.bidirectional:
        shape = replace(shape, longest_span=limits.context)
    model = TextModel(shape, weights)
    if backend.triton:
        model = checked_model(model, settings.workers)
        weights.backend = model.backend  # for the log, which must not name kernels that were given up
    log.info("Loaded %s of the text model (%s).", show_bytes(size), weights)
    if faster := weights.faster_settings:
        log.info("This CPU is faster with %s, at a small cost in accuracy.", " or ".join(faster))
    if settings.draft_head and limits.speculate:
        size += add_draft_head(model, settings.draft_head, weights, settings, room - size)
    elif not (backend.kernels or backend.triton or "speculate" in settings.model_fields_set):
        limits = replace(limits, speculate=0)  # plain torch rounds a token differently beside its draft
    return model, replace(size_capacity(model, limits, room - size), draft_head=bool(model.draft_head))


def add_draft_head(
    model: TextModel, name: str, weights: Weights, settings: DecoderSettings, room: int
) -> int:
    """Loads a trained draft head into the model, and returns the bytes that its weights take."""
    if settings.workers > 1 or model.pooling:
        raise SetupError("--draft-head needs a model that generates text, on one device.")
    head_weights = open_head_weights(name, model, weights.checkpoint, weights.quantization)
    head_weights.check_fits(room)
    size = head_weights.loaded_bytes()
    model.draft_head = load_draft_head(model, head_weights)
    log.info("Loaded %s of the draft head.", show_bytes(size))
    return size


def checked_model(model: TextModel, workers: int) -> TextModel:
    """Falls back to plain torch if the Triton kernels are wrong. Parallel workers fail instead."""
    try:
        check_kernels(model)
        check_sampler(model)
    except CheckFailed as error:
        if workers > 1 or model.backend.is_lost():
            raise SetupError(f"{error} --no-kernels selects plain torch, which is slower.") from error
        log.warning("%s Using plain torch, which is much slower.", error)
        return in_plain_torch(model)
    return model


def checked_forward(
    model: TextModel, capacity: Capacity, all_reduce: AllReduce | None = None
) -> LocalForward:
    forward = new_forward(model, capacity, all_reduce)
    if isinstance(forward, GraphForward):
        check_graphs(model, forward, capacity)
    return forward


def load_engine(checkpoint: Checkpoint, settings: DecoderSettings, share: int | None = None) -> Engine:
    shape = read_architecture(checkpoint.config)
    model, capacity = load_model(shape, open_weights(checkpoint, settings), settings, share)
    return Engine(model, capacity, Grammars(checkpoint, shape.vocabulary), checked_forward(model, capacity))
