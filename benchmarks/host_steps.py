"""The engine thread's CPU time for one step at long contexts, for benchmarks/host.py.

The scheduler, the batch builder and the GPU's sampler are real, steps overlap, and requests have Qwen's
sampling defaults. The forward pass costs nothing. The vocabulary is tiny, so that the sampler's arithmetic,
which a GPU would do, adds little to the cost of launching it. Its two Triton kernels are not launched.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

from chiasm_core.compute.backend import Backend
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.runner.model_runner import MIN_OVERLAPPED_CHANCE, STEP_COST_IN_TOKENS
from chiasm_decoder.runner.sampling import device
from chiasm_decoder.scheduling.drafts import DraftCost
from chiasm_decoder.scheduling.sequence import Sequence

VOCABULARY, STEP_TOKENS, DECODE_STEPS = 8, 2048, 200
QWEN = SamplingParams(10**4, temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)


def loaded_engine(requests: int, length: int, shared: int) -> Engine:
    """An engine with `requests` prompts of `length` waiting, whose first `shared` tokens are the same."""
    torch.set_num_threads(1)
    device.sample_rows = lambda *_: None
    embeddings, logits = torch.zeros(2 * STEP_TOKENS, 1), torch.randn(2 * requests, VOCABULARY)
    model: Any = SimpleNamespace(
        shape=replace(read_architecture(transformers.Qwen3VLConfig()), vocabulary=VOCABULARY),
        backend=Backend(torch.device("cpu"), torch.float32),
        adapters=[""],
        pooling=None,
        embed=lambda tokens: embeddings[: len(tokens)],
    )
    capacity = Capacity(2**16, STEP_TOKENS, 2 * requests, [150_000], DecoderSettings().speculate)
    engine = Engine(model, capacity, forward=lambda batch: logits[: len(batch.logits_indices)])
    engine.runner.overlaps = True
    engine.scheduler.drafts.cost = DraftCost(STEP_COST_IN_TOKENS["cuda"], 0, MIN_OVERLAPPED_CHANCE)
    random = np.random.default_rng(0)
    prefix = random.integers(VOCABULARY, size=shared).tolist()
    for seed in range(requests):
        prompt = prefix + random.integers(VOCABULARY, size=length - shared).tolist()
        engine.scheduler.add(Sequence(GenerateRequest("", prompt, [], replace(QWEN, seed=seed))))
    return engine


def step_ms(engine: Engine) -> float:
    started = time.thread_time()
    outputs, ended = engine.step(), time.thread_time()
    assert not any(output.finish for _, output in outputs), outputs[0][1]
    return 1000 * (ended - started)


def waiting_on_a_prefix(requests: int, shared: int) -> dict[str, float]:
    engine, times = loaded_engine(requests, shared + 20, shared), []
    while engine.scheduler.waiting:
        times.append(step_ms(engine))
    *waiting, starting = times
    return {"CPU ms a step": statistics.median(waiting), "CPU ms of the step that starts them all": starting}


def decoding(requests: int, length: int) -> dict[str, float]:
    engine = loaded_engine(requests, length, 0)
    while engine.scheduler.waiting or any(len(x.tokens) == length for x in engine.scheduler.running):
        engine.step()
    return {"CPU ms a step": statistics.median(step_ms(engine) for _ in range(DECODE_STEPS))}


STEP_WORKLOADS: dict[str, Callable[[], dict[str, float]]] = {
    "step-256-waiting-32k": lambda: waiting_on_a_prefix(256, 32768),
    "step-256-of-2400": lambda: decoding(256, 2400),
    "step-64-of-32k": lambda: decoding(64, 32768),
}
