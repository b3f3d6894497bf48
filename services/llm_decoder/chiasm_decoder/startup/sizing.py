"""Profiles the peak memory of the largest step, and gives the rest to the KV cache and recurrent states."""

import logging
from dataclasses import replace

import torch

from chiasm_core.compute.memory import peak_bytes
from chiasm_core.machine import show_bytes
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import SamplingParams
from chiasm_decoder.cache.blocks import blocks_for
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.runner.sampling.device import sample_all
from chiasm_decoder.scheduling.sequence import Chunk
from chiasm_decoder.startup.gpu_kernel_check import dummy_sequence, shallow
from chiasm_decoder.startup.pools import SEQUENCES, TYPICAL_TOKENS, Limits, Pools, largest_chunk

log = logging.getLogger(__name__)

COSTLIEST = SamplingParams(
    1, temperature=1, top_p=0.5, presence_penalty=1, logit_bias={0: 1.0}, top_logprobs=1
)


@torch.inference_mode()
def run_step(model: TextModel, capacity: Capacity, length: int) -> None:
    """Runs the last chunk of a prompt of `length` with a full batch of decodes, all on one dummy block.

    The forward pass captures its CUDA graphs too, so their memory counts toward the peak.
    """
    groups = len(model.shape.kv_cache_groups)

    def chunk(start: int, end: int) -> Chunk:
        return Chunk(dummy_sequence(model, end, [0] * blocks_for(end), sampling=COSTLIEST), start, end)

    prompt = chunk(max(0, length - largest_chunk(capacity.step_tokens, model.shape)), length)
    chunks = [prompt, *[chunk(0, 1)] * (capacity.max_samples - 1)]
    forward = new_forward(model, replace(capacity, pool_sizes=[1] * groups, state_slots=1))
    batch = build_batch(model, chunks)
    if sets := model.shape.deepstack:
        batch = replace(batch, deepstack=batch.embeddings.repeat(sets, 1, 1))
    logits = forward(batch)
    if isinstance(logits, torch.Tensor) and not model.pooling:
        sample_all(model.backend, logits.zero_(), [chunk.sequence for chunk in chunks])


def run_largest_steps(model: TextModel, capacity: Capacity) -> None:
    run_step(model, capacity, min(capacity.context, largest_chunk(capacity.step_tokens, model.shape)))
    if model.backend.device.type == "cuda" or not (model.backend.kernels or model.backend.triton):
        # torch's attention copies the keys, so its memory grows with the context. One layer measures that.
        run_step(shallow(model), capacity, capacity.context)


def size_capacity(model: TextModel, limits: Limits, room: int) -> Capacity:
    """`room` is the memory that is left after the weights, in bytes."""
    backend = model.backend
    pools = Pools(
        model.with_draft_layers().shape,
        backend.cache_dtype.itemsize,
        backend.device.type == "cuda",
        limits,
        room,
    )
    measured = peak_bytes(backend, lambda: run_largest_steps(model, pools.largest_step(room)))
    capacity = pools.divide(room, max(measured, pools.estimate_working_memory(room)))
    report(pools, capacity)
    return capacity


def report(pools: Pools, capacity: Capacity) -> None:
    limits, tokens = pools.limits, max(capacity.pool_sizes) * BLOCK_TOKENS
    if pages := capacity.pages:
        size = show_bytes(pages.count * (pages.page_bytes + pages.history_bytes))
        log.info("The KV pool holds %d tokens in %s, which all kinds of layer share as needed.", tokens, size)
    else:
        log.info(
            "The KV pool holds %d tokens in %s.", tokens, show_bytes(pools.kv_bytes(capacity.pool_sizes))
        )
        if slots := capacity.state_slots:
            log.info("The state pool holds %d recurrent states of %s.", slots, show_bytes(pools.slot_bytes))
    if pools.on_gpu:
        log.info(
            "A step takes up to %d sequences and %d tokens. %d sequences of %d tokens run at once.",
            *(capacity.max_sequences, capacity.step_tokens, pools.concurrent(capacity), TYPICAL_TOKENS),
        )
    if capacity.context < limits.context:
        room = "memory" if pools.on_gpu else "a quarter of the free memory"
        log.warning(
            "The context is %d tokens and not the model's %d: that is what fits in %s. See --max-model-len.",
            *(capacity.context, limits.context, "--kv-cache-tokens" if limits.kv_cache_tokens else room),
        )
    if capacity.max_sequences < (limits.max_sequences or SEQUENCES[0]):
        log.warning(
            "Running at most %d sequences at once, not %d: there is no memory for more.",
            *(capacity.max_sequences, limits.max_sequences or SEQUENCES[0]),
        )
